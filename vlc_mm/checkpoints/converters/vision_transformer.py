"""The vision weights, for MMPretrain's `VisionTransformer`."""

import re
from typing import Any

import torch

from vlc_mm.checkpoints.checkpoint import Checkpoint
from vlc_mm.checkpoints.converters.mae import StateDict
from vlc_mm.checkpoints.infer_config import infer_backbone_config

_NAMES = {
    r'^norm\.': 'ln1.',
    r'^blocks\.': 'layers.',
    r'\.norm(\d)': r'.ln\1',
    r'\.(qkv|proj)': r'.attn.\1',
    r'\.fc1': '.ffn.layers.0.0',
    r'\.fc2': '.ffn.layers.1',
}


def _under(state: StateDict, prefix: str) -> StateDict:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def export(checkpoint: Checkpoint) -> tuple[StateDict, dict[str, Any]]:
    """Weights, and the config of a backbone that computes what the encoder does without text."""
    encoder = infer_backbone_config(checkpoint)
    arch, side = encoder['arch'], encoder['patch_size']
    embed = _under(checkpoint.state_dict, 'backbone.patch_embed.')
    layers = _under(checkpoint.state_dict, 'backbone.transformer.')
    config = dict(
        type='VisionTransformer',
        arch=dict(
            embed_dims=arch['width'],
            num_layers=arch['depth'],
            num_heads=arch['heads'],
            feedforward_channels=arch['mlp_width'],
        ),
        img_size=tuple(encoder['img_size']),
        patch_size=side,
        norm_cfg=dict(type='LN', eps=float(f'{layers.pop("norm_eps"):.3g}')),
    )
    state = {}
    for key, value in layers.items():
        for ours, theirs in _NAMES.items():
            key = re.sub(ours, theirs, key)
        state[key] = value
    kernel = embed['projection.weight'].unflatten(1, (side, side, 3)).permute(0, 3, 1, 2)
    state['patch_embed.projection.weight'] = kernel
    # The image's modality type is the same at every position.
    modality = embed.get('modality', torch.zeros(arch['width']))
    positions = embed['positions'].flatten(0, 1) + modality
    if encoder['embedding'] == 'paper':
        config.update(with_cls_token=False, pre_norm=True, out_type='featmap')
        state.update({f'pre_norm.{key}': value for key, value in _under(embed, 'norm.').items()})
        positions = positions + embed['projection.bias']  # `pre_norm` takes the bias away.
    else:
        state['patch_embed.projection.bias'] = embed['projection.bias']
        state['cls_token'] = embed['class_token'][None, None]
        positions = torch.cat([modality[None], positions])
    state['pos_embed'] = positions[None]
    return {f'backbone.{key}': value for key, value in state.items()}, config
