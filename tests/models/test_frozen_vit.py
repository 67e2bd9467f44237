"""The backbone that keeps MAE frozen, against transformers' own model."""

import shutil

import numpy as np
import pytest
import torch
from mmpretrain.registry import MODELS
from transformers import ViTMAEConfig, ViTMAEModel

from tests import exported
from tests.support import VOCABULARY, assert_near, jitter, sample
from vlc_mm import InputError, Predictor, apis, load_model

ARCH = dict(width=16, depth=3, heads=2, mlp_width=24)


@pytest.fixture
def mae(desk):
    """transformers' model, which is also in the folder `mae`."""
    sizes = dict(hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=24)
    model = jitter(ViTMAEModel(ViTMAEConfig(image_size=32, patch_size=8, mask_ratio=0.0, **sizes)))
    model.save_pretrained('mae')
    (desk / 'words.txt').write_text('\n'.join(VOCABULARY))
    return model.eval()


def build_from_mae(task='VLCGrounding', **backbone):
    encoder = dict(type='FrozenViTEncoder', arch=ARCH, img_size=32, patch_size=8, vocab_size=20)
    encoder.update(dict(image_layers=[1, 2], fusion_width=8, mlp_width=8), **backbone)
    start = dict(type='Pretrained', checkpoint='mae')
    model = MODELS.build(dict(type=task, backbone=encoder, tokenizer='words.txt', init_cfg=start))
    model.init_weights()
    model.tokenize('cat')  # A checkpoint holds the vocabulary once it has been read.
    return model.eval()


@torch.no_grad()
def test_the_image_stem_gives_maes_hidden_states(mae):
    images, in_order = torch.randn(2, 3, 32, 32), torch.arange(16.0).expand(2, -1)
    hidden = mae(images, noise=in_order, output_hidden_states=True).hidden_states
    expected = torch.cat([hidden[2], hidden[1]], dim=-1)[:, 1:]
    assert_near(build_from_mae(image_layers=[2, 1]).backbone.image_stem(images).states, expected)


@pytest.mark.parametrize('task', ['VLCGrounding', 'VLCRetrieval'])
def test_the_fusion_learns_and_the_stems_do_not(mae, task):
    model, box = jitter(build_from_mae(task)).train(), np.array([[3.0, 5, 20, 21]])
    samples = [sample(text, row, gt_bboxes=box) for row, text in enumerate(['red cat', 'dog'])]
    model.parse_losses(model(torch.randn(2, 3, 32, 32), samples, 'loss'))[0].backward()
    weights = dict(model.backbone.named_parameters())
    learning = {name for name, weight in weights.items() if weight.grad is not None}
    assert learning == {name for name, weight in weights.items() if weight.requires_grad}
    assert learning == {name for name in weights if name.startswith('fusion.')}


def test_a_checkpoint_serves_every_command_without_the_published_files(mae, command):
    model = jitter(build_from_mae())
    torch.save(model.state_dict(), 'tuned.pth')
    shutil.rmtree('mae')
    images, samples = torch.randn(1, 3, 32, 32), [sample('red cat')]
    for task in (None, 'VLCTask'):
        reopened = load_model('tuned.pth', task)
        assert_near(reopened(images, samples).patches, model(images, samples).patches)
    [expected], _ = command('ground tuned.pth photos/1.jpg "the red cat" --out cat.png')
    command('convert tuned.pth tuned.safetensors')
    assert command('ground tuned.safetensors photos/1.jpg "the red cat"')[0] == [expected]
    larger = Predictor('tuned.pth', image_size=48).ground('photos/1.jpg', 'cat')
    assert larger.affinity.shape == (6, 6)
    command('draw words tuned.pth photos/1.jpg "the red cat" --out words.png')
    command('draw clusters tuned.pth photos/1.jpg --out clusters.png')
    assert 'does not support' in command('convert tuned.pth vit.pth --to mmpretrain', 2)[1][0]


@pytest.mark.slow
@pytest.mark.extended
def test_an_export_runs_from_its_metadata(mae):
    pytest.importorskip('onnxscript')
    torch.save(jitter(build_from_mae()).state_dict(), 'tuned.pth')
    apis.export_onnx('tuned.pth', 'tuned.onnx')
    photos, texts = ['photos/4.jpg'] * 2, ['dog', 'the red cat on the mat']
    outputs = exported.run_exported('tuned.onnx', photos, texts)
    for row, expected in enumerate(Predictor('tuned.pth').ground(photos, texts)):
        np.testing.assert_allclose(outputs['affinity'][row], expected.affinity, atol=1e-4)


def test_weights_and_settings_that_do_not_fit_are_refused(mae):
    trained = build_from_mae().state_dict()
    with pytest.raises(InputError, match=r'with image_layers=\[1, 2\], and the config has \[2, 3'):
        build_from_mae(image_layers=[2, 3]).load_state_dict(trained)
    with pytest.raises(InputError, match='for a FrozenViTEncoder, and the config has a VLCEncoder'):
        load_model('grounding.pth').load_state_dict(trained)
    with pytest.raises(InputError, match='for a VLCEncoder, and the config has a FrozenViTEncoder'):
        build_from_mae().load_state_dict(torch.load('grounding.pth')['state_dict'])
    for layers in ([], [0], [4]):
        with pytest.raises(InputError, match='Give blocks from 1 to 3'):
            build_from_mae(image_layers=layers)
