"""LoRA's layers against the equation, and its checkpoints. tests/engine/test_lora.py trains."""

import copy

import pytest
import torch
from mmengine.logging import MMLogger
from mmpretrain.models.peft.lora import LoRALinear
from mmpretrain.registry import MODELS
from torch import nn

import vlc_mm
from tests.models import plain
from tests.support import ARCH, assert_near, jitter, sample, small_model
from vlc_mm import InputError
from vlc_mm.checkpoints import metadata

RANK, ALPHA = 3, 5
LORA = dict(rank=RANK, alpha=ALPHA)
SIZES = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
TOWERS = dict(
    text_config=dict(SIZES, vocab_size=20, max_position_embeddings=12),
    vision_config=dict(SIZES, image_size=32, patch_size=8),
)
NARROW = dict(img_size=(24, 32), depth=2, fusion_width=8, mlp_width=8)
ENCODER = dict(arch=ARCH, img_size=(24, 32), patch_size=8, vocab_size=20)
BACKBONES = {
    'vlc': dict(ENCODER, type='VLCEncoder'),
    'late': dict(ENCODER, type='VLCEncoder', fusion_depth=1, frozen_stages=1),
    'vit': dict(ENCODER, type='FrozenViTEncoder', image_layers=[1], **NARROW),
    'siglip': dict(type='SigLIPEncoder', towers=TOWERS, **NARROW),
}
IDS = torch.tensor([[2, 5, 7, 9, 3], [2, 6, 8, 10, 3]])


class ByEquation(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        w, a, b = self.layer.original_layer, self.layer.lora_down.weight, self.layer.lora_up.weight
        return x @ (w.weight + ALPHA / RANK * b @ a).T + w.bias


def grounding(backbone='vlc', **options):
    return jitter(MODELS.build(dict(type='VLCGrounding', backbone=BACKBONES[backbone] | options)))


def patches(model):
    torch.manual_seed(1)
    return model.eval().encode(torch.randn(2, 3, 24, 32), IDS).patches


def learning(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize('with_cp', [False, True])
@pytest.mark.parametrize('rows', [None, [0], [0, 1, 2, 3, 4]], ids=['all', 'unprojected', 'some'])
@pytest.mark.parametrize('targets', ['qkv', 'fc1', '.*'])
def test_states_and_gradients_follow_the_equation(targets, rows, with_cp):
    encoder = grounding(lora=dict(LORA, targets=targets), with_cp=with_cp).backbone
    reference, images = copy.deepcopy(encoder), torch.randn(2, 3, 24, 32)
    for block in reference.transformer.blocks:
        for name, layer in block.named_children():
            if isinstance(layer, LoRALinear):
                setattr(block, name, ByEquation(layer))
    expected = [plain.encode(reference, *pair)[0] for pair in zip(images, IDS, strict=True)]
    expected = torch.stack(expected)[:, rows or slice(None)]
    chosen = rows and torch.tensor([rows] * 2)
    states = encoder(images, IDS, text_rows=chosen, read_patches=rows is None).text
    assert_near(states, expected)

    def gradients(model, output):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.autograd.grad(output.sin().sum(), weights)

    torch.testing.assert_close(
        gradients(encoder, states), gradients(reference, expected), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize('backbone', BACKBONES)
def test_adapters_start_at_nothing_and_merge(backbone, tmp_path):
    base, model = grounding(backbone), grounding(backbone, lora=LORA)
    model.load_state_dict(base.state_dict())
    assert_near(patches(model), patches(base))

    names = learning(model)
    assert all('.lora_' in name or name.startswith('backbone.fusion.') for name in names)
    assert {name for name in learning(base) if 'fusion' in name} < names
    patches(jitter(model)).sum().backward()
    # DDP needs a gradient for each.
    assert all(model.get_parameter(n).grad is not None for n in names if '.lora_' in n)

    torch.save(model.state_dict(), tmp_path / 'lora.pth')
    assert metadata.unpack(model.get_extra_state())['format_version'] == 2
    merged = vlc_mm.load_model(tmp_path / 'lora.pth')
    assert merged.state_dict().keys() == base.state_dict().keys()
    assert_near(patches(merged), patches(model))
    assert (patches(merged) - patches(base)).abs().max() > 0.01
    again = grounding(backbone, lora=LORA)
    again.load_state_dict(model.state_dict())
    assert torch.equal(patches(again), patches(model))


def test_a_stem_with_adapters_is_not_frozen():
    def frozen(backbone, **lora):
        encoder = grounding(backbone, lora=lora).backbone
        return encoder.frozen_image_stem() is not None, encoder.frozen_text_stem() is not None

    assert frozen('late') == (True, False) and frozen('vit') == frozen('siglip') == (False, False)
    assert frozen('siglip', targets='.*text_model.*') == (True, False)
    assert frozen('siglip', targets='.*vision_model.*') == (False, True)
    assert not any('blocks.0' in name for name in learning(grounding('late', lora={})))


def test_adapters_take_the_layer_decay_of_their_block():
    model = grounding(lora=LORA)
    depths = {model.get_layer_depth(name) for name in learning(model) if 'blocks.1.' in name}
    assert depths == {model.get_layer_depth('backbone.transformer.blocks.1.norm1.weight')}


def test_mmpretrains_wrapper_means_the_same(tmp_path):
    settings = dict(rank=2, alpha=4, targets=[dict(type='qkv'), dict(type='.*1.fc1', rank=5)])
    wrapper = dict(type='LoRAModel', module=BACKBONES['vlc'], **settings)
    torch.manual_seed(0)
    theirs = jitter(MODELS.build(wrapper))  # MMPretrain's own class, around our encoder.
    model = MODELS.build(dict(type='VLCGrounding', backbone=wrapper))
    weights = dict(theirs.module.named_parameters())
    assert {f'backbone.{n}' for n, w in weights.items() if w.requires_grad} == learning(model)
    for name, weight in model.backbone.named_parameters():
        weight.data.copy_(weights[name])
    torch.save(model.state_dict(), tmp_path / 'lora.pth')
    images, rows = torch.randn(2, 3, 24, 32), IDS[:, :1] * 0
    merged = vlc_mm.load_model(tmp_path / 'lora.pth').backbone
    assert_near(merged(images, IDS, text_rows=rows).text, theirs(images, IDS, text_rows=rows).text)


def test_heads_and_named_parts_learn_too():
    lora = dict(trainable=['text_embed', 'norm2'])
    model = small_model('VLCVQA', dict(lora=lora), answers=['cat', 'dog'])
    loss = model.loss(torch.randn(1, 3, 24, 32), [sample('', question='a', gt_answer=['cat'])])
    loss['loss_vqa'].backward()
    trained = {name for name, weight in model.named_parameters() if weight.grad is not None}
    parts = ('.lora_', 'vqa_head.', 'text_embed.', '.norm2.')
    assert trained == {n for n, _ in model.named_parameters() if any(part in n for part in parts)}


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(lora=dict(targets=['qkv', 'fc3'])), r"'fc3', which matches nothing.*blocks\.N\.fc1"),
        (dict(lora=dict(targets='(')), 'matches nothing'),
        (dict(lora=dict(targets=[])), 'targets is empty'),
        (dict(lora=dict(targets='blocks.0.qkv'), frozen_stages=1), 'matches nothing'),
        (dict(lora=dict(targets=[dict(type='qkv', r=2)])), 'has no r'),
        (dict(lora=dict(trainable='words')), "trainable has 'words'"),
        (dict(lora={}, frozen_stages=2), 'every block is frozen'),
        (dict(lora=dict(r=8)), 'has no r. Its keys are rank'),
        (dict(lora=dict(rank=0)), 'rank is 0'),
        (dict(lora=dict(alpha='8')), 'alpha is'),
        (dict(lora=dict(drop_rate=1)), 'drop_rate is 1'),
        (dict(lora=8), 'Give a dict'),
        (dict(backbone='siglip', lora={}, frozen=False), 'frozen is False'),
    ],
)
def test_settings_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        grounding(**options)


@pytest.mark.parametrize('change', [dict(rank=4), dict(alpha=6), dict(targets='qkv')])
def test_other_adapters_are_refused(change):
    with pytest.raises(InputError, match='other LoRA targets, rank or alpha'):
        grounding(lora=LORA | change).load_state_dict(grounding(lora=LORA).state_dict())


def test_random_frozen_weights_are_warned_of(monkeypatch):
    warnings = []
    monkeypatch.setattr(MMLogger, 'warning', lambda self, text: warnings.append(text))
    model = grounding(lora=LORA)
    model.load_state_dict(grounding().state_dict())
    model.train()
    assert warnings == []
    grounding(lora=LORA).train().train()
    assert len(warnings) == 1 and 'random values' in warnings[0]
