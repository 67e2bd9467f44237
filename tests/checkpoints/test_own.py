import pytest
import torch
from mmengine.runner import load_checkpoint

from tests.support import ARCH, VOCABULARY, small_model
from vlc_mm import InputError
from vlc_mm.checkpoints import metadata


@pytest.fixture
def saved(tmp_path):
    model = small_model()
    torch.save({'state_dict': model.state_dict()}, tmp_path / 'own.pth')
    return model, str(tmp_path / 'own.pth')


def test_a_pretrained_model_hands_on_its_encoder_and_vocabulary(saved):
    model = small_model('VLCGrounding', backbone=dict(max_text_length=50), tokenizer='absent.txt')
    model._shared.tokenizer = None
    load_checkpoint(model, saved[1])
    assert model.tokenizer.vocabulary == VOCABULARY
    assert (model.load_report.kind, model.load_report.new) == ('VLCPretraining', [])
    inputs = torch.randn(1, 3, 24, 32), torch.tensor([[2, 8, 3]])
    assert torch.equal(model.backbone(*inputs).text, saved[0].backbone(*inputs).text)


def test_the_encoder_alone_takes_a_prefix(saved):
    start = dict(type='Pretrained', checkpoint=saved[1], prefix='backbone.')
    model = small_model('VLCGrounding', backbone=dict(init_cfg=start))
    model.init_weights()
    torch.testing.assert_close(model.backbone.state_dict(), saved[0].backbone.state_dict())


@pytest.mark.parametrize('backbone', [dict(embedding='release'), dict(arch={**ARCH, 'heads': 2})])
def test_settings_that_shapes_do_not_show_are_checked(saved, backbone):
    with pytest.raises(InputError, match=r'own\.pth was trained with'):
        load_checkpoint(small_model(backbone=backbone), saved[1])


def test_a_later_format_asks_for_an_upgrade():
    model = small_model()
    state = {**model.state_dict(), metadata.KEY: metadata.pack(format_version=3)}
    with pytest.raises(InputError, match='Upgrade vlc_mm'):
        model.load_state_dict(state)


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ({'conv1.weight': torch.ones(1)}, 'neither an MAE nor'),
        ([1, 2], 'holds a list'),
        ({}, 'neither'),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / 'other.pth')
    with pytest.raises(InputError, match=rf'other\.pth.*{message}'):
        load_checkpoint(small_model(), str(tmp_path / 'other.pth'))


@pytest.mark.parametrize(
    ('source', 'message'),
    [('runs/absent.pth', 'does not exist'), ('mae_vit-bsae', 'known model'), ('.', 'holds no')],
)
def test_sources_that_lead_nowhere(source, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(small_model(), source)
