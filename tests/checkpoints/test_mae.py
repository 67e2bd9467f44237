import argparse
import re
from pathlib import Path

import mmpretrain
import pytest
import torch
from mmpretrain.apis.model import ModelHub
from mmpretrain.registry import MODELS
from PIL import Image
from torchvision.transforms import functional as TF
from transformers import ViTMAEConfig, ViTMAEForPreTraining

from tests.support import ARCH, from_hub, jitter, small_model
from vlc_mm import InputError
from vlc_mm.ops.patches import gather_rows

MMPRETRAIN_NAME = 'mae_vit-base-p16_8xb512-amp-coslr-1600e_in1k'


def base_from(checkpoint, **mim_options):
    model = MODELS.build(
        dict(
            type='VLCPretraining',
            backbone=dict(type='VLCEncoder', img_size=224, embedding='release', vocab_size=8),
            mim_head=dict(type='VLCMIMHead', **mim_options),
            init_cfg=dict(type='Pretrained', checkpoint=checkpoint),
        )
    )
    model.init_weights()
    return model.eval()


def assert_same(model, images, restore, states, pixels, loss):
    """Compare with an MAE that left `states` for the class token and the visible patches."""
    order = restore.argsort(dim=1)
    visible, hidden = order[:, : states.shape[1] - 1], order[:, states.shape[1] - 1 :]
    encoding = model.backbone(images, visible=visible)
    pairs = {
        'encoder': (torch.cat([encoding.class_token, encoding.patches], 1), states),
        'decoder': (model.mim_head(encoding, visible, hidden), gather_rows(pixels, hidden)),
        'loss': (model.mim_head.score(encoding, images, visible, hidden).losses.mean(), loss),
    }
    for name, (ours, theirs) in pairs.items():
        print(f'{name}: greatest difference {(ours - theirs).abs().max():.1e}')
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def assert_same_as_transformers(model, theirs, images):
    noise = torch.rand(len(images), model.backbone.grid[0] ** 2)
    output, states = theirs(images, noise=noise), theirs.vit(images, noise=noise).last_hidden_state
    assert_same(model, images, output.ids_restore, states, output.logits, output.loss)


@pytest.mark.slow
@torch.no_grad()
def test_real_weights_equal_transformers(real_data):
    name = 'facebook/vit-mae-base'
    from_hub(name, 'model.safetensors')
    files = sorted((real_data / 'coco-tiny/val2017').iterdir())[:2]
    images = torch.stack(
        [TF.to_tensor(Image.open(f).convert('RGB').resize((224, 224))) for f in files]
    )
    images = TF.normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    model = base_from(name)
    assert (model.load_report.unused, model.load_report.resized) == ([], [])
    theirs = ViTMAEForPreTraining.from_pretrained(name, mask_ratio=0.6).eval()
    assert_same_as_transformers(model, theirs, images)


@pytest.mark.extended
@pytest.mark.slow
@torch.no_grad()
def test_a_model_name_gives_mmpretrains_mae(tmp_path, monkeypatch):
    theirs = mmpretrain.get_model(MMPRETRAIN_NAME)
    theirs.init_weights()
    jitter(theirs, 0.01)

    def serve(url, destination):
        assert url == ModelHub.get(MMPRETRAIN_NAME).weights
        torch.save({'state_dict': theirs.state_dict(), 'meta': {}}, destination)

    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    monkeypatch.setattr(torch.hub, 'download_url_to_file', serve)
    model, images = base_from(MMPRETRAIN_NAME, norm_pix=True), torch.randn(2, 3, 224, 224)
    states, mask, restore = theirs.backbone(images)
    pixels = theirs.neck(states, restore)
    assert_same(model, images, restore, states, pixels, theirs.head.loss(pixels, images, mask))


@pytest.fixture
def small_mae(tmp_path):
    config = ViTMAEConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48,
        image_size=32, patch_size=8, layer_norm_eps=1e-2, decoder_hidden_size=16,
        decoder_num_hidden_layers=2, decoder_num_attention_heads=2, decoder_intermediate_size=64,
    )  # fmt: skip
    model = jitter(ViTMAEForPreTraining(config)).eval()
    model.save_pretrained(tmp_path / 'mae')
    return model


def started_from(checkpoint, **backbone):
    backbone = {'img_size': 32, 'embedding': 'release', **backbone}
    model = small_model(
        backbone=backbone, init_cfg=dict(type='Pretrained', checkpoint=str(checkpoint))
    )
    for name, parameter in model.named_parameters():
        if name.endswith('modality'):
            parameter.data.zero_()
    model.init_weights()
    return model.eval()


@torch.no_grad()
def test_a_local_folder_and_a_live_state_dict(small_mae, tmp_path):
    torch.save(small_mae.state_dict(), tmp_path / 'state.bin')
    model = started_from(tmp_path / 'mae')
    assert_same_as_transformers(model, small_mae, torch.randn(2, 3, 32, 32))
    live = started_from(tmp_path / 'state.bin')
    assert live.load_report.loaded == model.load_report.loaded
    assert live.backbone.transformer.norm.eps == pytest.approx(1e-12, rel=1e-6, abs=0)
    live.load_state_dict(model.state_dict())
    assert live.mim_head.transformer.blocks[1].norm2.eps == pytest.approx(1e-2)


@pytest.mark.parametrize('with_decoder', [True, False])
def test_metas_layout(real_data, tmp_path, with_decoder):
    """The VLC authors' transformer is Meta's MAE class, so its tensors have Meta's names."""
    from safetensors.torch import load_file

    folder = real_data / 'authors-release'
    state = torch.load(folder / 'tiny.ckpt', weights_only=True)['state_dict']
    meta = {
        k.removeprefix('transformer.'): v for k, v in state.items() if k.startswith('transformer.')
    }
    meta = {k: v for k, v in meta.items() if with_decoder or not re.match('decoder|mask_token', k)}
    torch.save({'model': meta, 'args': argparse.Namespace(epochs=1)}, tmp_path / 'mae.pth')
    arch = dict(width=64, depth=2, heads=4, mlp_width=256)
    model = small_model(
        backbone=dict(arch=arch, img_size=64, patch_size=16, vocab_size=200, embedding='release'),
        mim_head=dict(type='VLCMIMHead', width=32, depth=2, heads=4),
        init_cfg=dict(type='Pretrained', checkpoint=str(tmp_path / 'mae.pth')),
    )
    model.init_weights()
    assert model.load_report.unused == []
    assert ('mim_head.predict.weight' in model.load_report.loaded) == with_decoder

    # With the release's text side set by name, its code's outputs must come out.
    text, bert = model.backbone.text_embed, 'text_embeddings.{}.weight'.format
    text.words.data = state[bert('word_embeddings')]
    text.positions.data = (
        state[bert('position_embeddings')] + state[bert('token_type_embeddings')][0]
    )
    text.norm.weight.data = state[bert('LayerNorm')]
    text.norm.bias.data = state['text_embeddings.LayerNorm.bias']
    text.modality.data, model.backbone.patch_embed.modality.data = state[
        'token_type_embeddings.weight'
    ]
    expected = load_file(folder / 'expected.safetensors')
    result = model.backbone(expected['in.image'], expected['in.text_ids'], expected['in.text_mask'])
    torch.testing.assert_close(result.patches, expected['full.image'][:, 1:], atol=1e-4, rtol=0)


def test_the_report_says_what_was_resized_and_new(small_mae, tmp_path):
    model = started_from(tmp_path / 'mae', img_size=(48, 64), embedding='paper')
    report = model.load_report
    assert report.resized == ['backbone.patch_embed.positions', 'mim_head.positions']
    assert report.unused == ['backbone.patch_embed.class_token']
    new_parts = {'.'.join(key.split('.')[:2]) for key in report.new}
    assert new_parts == {
        'backbone.text_embed', 'backbone.patch_embed', 'mlm_head.classifier', 'itm_head.classifier',
    }  # fmt: skip
    assert str(tmp_path / 'mae') in str(report)
    table = small_mae.state_dict()['decoder.decoder_pos_embed'][0, 1:].T.reshape(1, 16, 4, 4)
    expected = torch.nn.functional.interpolate(table, (6, 8), mode='bicubic')[0].permute(1, 2, 0)
    torch.testing.assert_close(model.mim_head.positions, expected)


@pytest.mark.parametrize(
    ('backbone', 'message'),
    [
        (dict(arch={**ARCH, 'depth': 3}), r'lacks 12 backbone tensors.*blocks\.2'),
        (dict(arch={**ARCH, 'depth': 1}), r'no place for.*blocks\.1'),
        (dict(arch={**ARCH, 'width': 64}), 'does not fit'),
        (dict(patch_size=16), r'projection\.weight is \[32, 192\]'),
    ],
)
def test_an_mae_of_another_size_fails(small_mae, tmp_path, backbone, message):
    with pytest.raises(InputError, match=f'{re.escape(str(Path(tmp_path, "mae")))}.*{message}'):
        started_from(tmp_path / 'mae', **backbone)
