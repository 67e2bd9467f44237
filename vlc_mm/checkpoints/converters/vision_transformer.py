"""Converts our encoder to MMPretrain's `VisionTransformer`, for `convert --to mmpretrain`."""

from typing import Any

import torch

from vlc_mm.checkpoints.checkpoint import Checkpoint
from vlc_mm.checkpoints.converters import StateDict, rename_keys, select_prefix
from vlc_mm.checkpoints.infer_config import infer_backbone_config

_NAMES = {
    r'^norm\.': 'ln1.',
    r'^blocks\.': 'layers.',
    r'\.norm(\d)': r'.ln\1',
    r'\.(qkv|proj)': r'.attn.\1',
    r'\.fc1': '.ffn.layers.0.0',
    r'\.fc2': '.ffn.layers.1',
}


def convert(checkpoint: Checkpoint) -> tuple[StateDict, dict[str, Any]]:
    """Return the weights and config of a ViT that computes what the encoder does without text.

    The keys of the weights start with `backbone.`.
    """
    encoder = infer_backbone_config(checkpoint)
    arch, patch_size = encoder['arch'], encoder['patch_size']
    embed = select_prefix(checkpoint.state_dict, 'backbone.patch_embed.')
    layers = select_prefix(checkpoint.state_dict, 'backbone.transformer.')
    config = dict(
        type='VisionTransformer',
        arch=dict(
            embed_dims=arch['width'],
            num_layers=arch['depth'],
            num_heads=arch['heads'],
            feedforward_channels=arch['mlp_width'],
        ),
        img_size=tuple(encoder['img_size']),
        patch_size=patch_size,
        norm_cfg=dict(type='LN', eps=float(f'{layers.pop("norm_eps"):.3g}')),
    )
    state = rename_keys(layers, _NAMES)
    kernel = embed['projection.weight'].unflatten(1, (patch_size, patch_size, 3))
    state['patch_embed.projection.weight'] = kernel.permute(0, 3, 1, 2)
    # The modality embedding is the same for every patch, so it can join the position embeddings.
    modality = embed.get('modality', torch.zeros(arch['width']))
    positions = embed['positions'].flatten(0, 1) + modality
    if encoder['embedding'] == 'paper':
        config.update(with_cls_token=False, pre_norm=True, out_type='featmap')
        state.update({f'pre_{key}': embed[key] for key in embed if key.startswith('norm.')})
        positions = positions + embed['projection.bias']  # That projection has no bias.
    else:
        state['patch_embed.projection.bias'] = embed['projection.bias']
        state['cls_token'] = embed['class_token'][None, None]
        positions = torch.cat([modality[None], positions])
    state['pos_embed'] = positions[None]
    return {f'backbone.{key}': value for key, value in state.items()}, config
