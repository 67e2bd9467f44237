"""One way from a checkpoint to a model: the stored config wins, and mismatches come together."""

import pytest
import torch
from mmpretrain.registry import MODELS

from tests.support import ARCH, HEADS, small_model
from vlc_mm import InputError, Predictor, load_model
from vlc_mm.apis import convert
from vlc_mm.checkpoints import load_checkpoint, metadata
from vlc_mm.models import VLCEncoder, VLCITMHead


@pytest.fixture
def customised(tmp_path, monkeypatch):
    """A pretraining checkpoint with settings that no tensor shows."""
    monkeypatch.setattr(MODELS, '_module_dict', dict(MODELS.module_dict))
    MODELS.register_module(module=type('MyEncoder', (VLCEncoder,), {}))
    MODELS.register_module(module=type('MyHead', (VLCITMHead,), {}))
    model = small_model(
        backbone=dict(type='MyEncoder'),
        itm_head=dict(type='MyHead', pooler=True),
        data_preprocessor=dict(to_rgb=False),
    )
    torch.save(model.state_dict(), tmp_path / 'mine.pth')
    return tmp_path / 'mine.pth'


@pytest.mark.parametrize('task', ['VLCMatching', 'VLCRetrieval', 'for inference'])
def test_the_stored_config_wins_under_another_head(customised, task):
    model = Predictor(customised).model if task == 'for inference' else load_model(customised, task)
    assert (type(model.backbone).__name__, type(model.itm_head).__name__) == ('MyEncoder', 'MyHead')
    assert model.data_preprocessor.to_rgb is False
    assert model.load_report.new == []


def test_vision_weights_keep_their_channel_order(customised):
    config = convert(customised, customised.with_name('vit.pth'), 'mmpretrain')
    assert config['data_preprocessor']['to_rgb'] is False


def test_without_a_config_the_shapes_decide(tmp_path):
    model = small_model(backbone=dict(embedding='release', max_text_length=9))
    state = model.state_dict()
    fields = metadata.unpack(state[metadata.KEY])
    del fields['model']
    torch.save({**state, metadata.KEY: metadata.pack(**fields)}, tmp_path / 'old.pth')
    assert 'model' not in load_checkpoint(tmp_path / 'old.pth').metadata
    rebuilt = load_model(tmp_path / 'old.pth')
    assert type(rebuilt) is type(model) and rebuilt.backbone.max_text_length == 9
    torch.testing.assert_close(dict(rebuilt.named_parameters()), dict(model.named_parameters()))


def test_all_mismatches_are_reported_at_once():
    trained = small_model(itm_head=dict(HEADS['itm_head'], pooler=True))
    arch = {**ARCH, 'depth': 3, 'mlp_width': 40}
    model = small_model(backbone=dict(arch=arch, embedding='release', vocab_size=24))
    before = {name: value.clone() for name, value in model.named_parameters()}
    with pytest.raises(InputError) as raised:
        model.load_state_dict(trained.state_dict())
    for expected in (
        'Match model.backbone.arch',
        "embedding='paper', and the config has 'release'",
        'text_embed.words is [20, 32] there and [24, 32] here',
        'blocks.*.fc1.weight is [48, 32] there and [40, 32] here',
        'mlm_head.classifier.bias is [20] there',
        'backbone tensors, such as',
        'model.itm_head.pooler to True',
    ):
        assert str(raised.value).count(expected) == 1, expected
    torch.testing.assert_close(dict(model.named_parameters()), before)


@pytest.mark.parametrize(('load', 'option'), [(load_model, 'strict'), (Predictor, 'task')])
def test_an_option_reaches_the_model_whatever_its_name(customised, load, option):
    with pytest.raises(InputError, match=f"cannot be built.*'{option}'"):
        load(customised, **{option: False})
