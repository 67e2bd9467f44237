"""`VLCEncoder`: padding, image sizes, stochastic depth, checkpointing and bad settings."""

import pytest
import torch

from tests.models import plain
from tests.support import ARCH, jitter
from vlc_mm import InputError
from vlc_mm.models import VLCEncoder


def build_encoder(**options):
    return jitter(VLCEncoder(**{'arch': ARCH, 'img_size': (12, 18), 'patch_size': 6, **options}))


@pytest.mark.parametrize('embedding', ['paper', 'release'])
def test_padding_of_text_and_patches_is_ignored(embedding):
    model, images = build_encoder(embedding=embedding), torch.randn(1, 3, 12, 18)
    ids = torch.tensor([[2, 7, 3, 9, 9]])
    valid = torch.tensor([[[True, True, False], [True, True, False]]])
    result = model(images, ids, torch.tensor([[1, 1, 1, 0, 0]]), patch_mask=valid)
    text, _, patches = plain.encode(model, images[0], [2, 7, 3], visible=[0, 1, 3, 4])
    torch.testing.assert_close(result.text[0, :3], text)
    torch.testing.assert_close(result.patches[valid.flatten(1)], patches)


def test_another_image_size_equals_resizing_at_load():
    model = build_encoder()
    larger = build_encoder(img_size=(30, 24))
    images = torch.randn(2, 3, 30, 24)
    larger.load_state_dict(model.state_dict())
    assert larger.load_report.resized == ['backbone.patch_embed.positions']
    torch.testing.assert_close(model(images).patches, larger(images).patches)


def test_drop_path_acts_in_training_only():
    model = build_encoder(drop_path_rate=0.5)
    images = torch.randn(1, 3, 12, 18).expand(64, -1, -1, -1)
    assert len(model(images).patches.sum((1, 2)).round(decimals=2).unique()) == 4
    expected = plain.encode(model, images[0], [])[2]
    torch.testing.assert_close(model.eval()(images).patches[5], expected)


def test_checkpointing_keeps_fewer_activations():
    def saved_values(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            model(torch.randn(16, 3, 12, 18))
        return sum(sizes)

    assert saved_values(build_encoder(with_cp=True)) < saved_values(build_encoder()) / 3


@pytest.mark.parametrize(('arch', 'millions'), [('base', 86), ('large', 304)])
def test_sizes_are_those_of_vit(arch, millions):
    with torch.device('meta'):
        model = VLCEncoder(arch)
    count = sum(p.numel() for name, p in model.named_parameters() if 'text_embed' not in name)
    assert round(count / 1e6) == millions


def test_bad_settings():
    with pytest.raises(InputError, match='multiple of 6'):
        build_encoder(img_size=20)
    with pytest.raises(InputError, match="'base', 'large'"):
        build_encoder(arch='huge')
    with pytest.raises(InputError, match='max_text_length'):
        build_encoder()(torch.zeros(1, 3, 12, 18), torch.zeros(1, 41, dtype=torch.long))
