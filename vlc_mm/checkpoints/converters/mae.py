"""Converts MAE's weights from the layout of Meta, MMPretrain or transformers to ours.

A plain ViT has the same names, and so has the vision part of ViLT's and the VLC authors' files.
"""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from vlc_mm.checkpoints.converters import StateDict, rename_keys
from vlc_mm.errors import InputError

_ENCODER, _DECODER = 'backbone.transformer.', 'mim_head.transformer.'
_PATCHES = 'backbone.patch_embed.'

# Regular expressions for the start of a key. The alternatives are the three layouts' names.
_ENCODER_PREFIXES = {
    'cls_token|embeddings.cls_token': _PATCHES + 'class_token',
    'pos_embed|embeddings.position_embeddings': _PATCHES + 'positions',
    'patch_embed.proj(ection)?|embeddings.patch_embeddings.projection': _PATCHES + 'projection',
    'blocks|layers|encoder.layer': _ENCODER + 'blocks',
    'norm|ln1|layernorm': _ENCODER + 'norm',
}
_DECODER_PREFIXES = {
    'decoder_embed': 'mim_head.embed',
    'mask_token': 'mim_head.mask_token',
    'decoder_pos_embed': 'mim_head.positions',
    'decoder_pred': 'mim_head.predict',
    'decoder_(blocks|layers|encoder.layer)': _DECODER + 'blocks',
    'decoder_norm|ln1': _DECODER + 'norm',
}
# The same for what follows the number of a transformer block.
_BLOCK_LAYERS = {
    r'(attn|mlp)\.': '',
    'attention.(attention.query|q_proj)': 'query',
    'attention.(attention.key|k_proj)': 'key',
    'attention.(attention.value|v_proj)': 'value',
    'attention.(output.dense|o_proj)': 'proj',
    'ffn.layers.0.0|intermediate.dense': 'fc1',
    'ffn.layers.1|output.dense': 'fc2',
    'ln1|layernorm_before': 'norm1',
    'ln2|layernorm_after': 'norm2',
}


class Layout(NamedTuple):
    """One project's way of naming MAE's parameters.

    Attributes:
        name: What messages call the layout.
        marker: A regular expression for a key that only this layout has.
        norm_eps: The LayerNorm epsilon that the project uses by default.
    """

    name: str
    marker: str
    norm_eps: float


LAYOUTS = (
    Layout("Meta's MAE", r'patch_embed\.proj\.weight', 1e-6),
    Layout("MMPretrain's MAE", r'(backbone\.)?layers\.0\.ffn\.layers\.1\.weight', 1e-6),
    Layout("transformers' MAE", r'(vit\.)?embeddings\.patch_embeddings\.projection\.weight', 1e-12),
)


def find_layout(state: StateDict) -> Layout | None:
    """Return the layout that the keys follow, or None if they are not an MAE's or a ViT's."""
    for layout in LAYOUTS:
        if any(re.fullmatch(layout.marker, key) for key in state):
            return layout
    return None


def _split_positions(table: Tensor, source: str) -> tuple[Tensor, Tensor]:
    """Split positions `(1, 1 + S * S, D)` into the class token's `(D,)` and a grid `(S, S, D)`."""
    side = math.isqrt(table.shape[-2] - 1)
    if table.ndim != 3 or side**2 != table.shape[1] - 1:
        raise InputError(
            f'{source} has position embeddings of shape {list(table.shape)}, which are not those '
            'of a class token and a square grid. Give an MAE checkpoint.'
        )
    return table[0, 0], table[0, 1:].unflatten(0, (side, side))


def convert(state: StateDict, layout: Layout, source: str, norm_eps: float | None) -> StateDict:
    """Return the weights under our names and in our shapes. Unknown keys are left as they are.

    Args:
        state: The weights of an encoder, with or without its decoder.
        layout: The result of `find_layout`.
        source: The checkpoint's path or name, for messages.
        norm_eps: The LayerNorm epsilon in the checkpoint's config, or None for the layout's.
    """
    # MMPretrain and transformers nest the encoder and the decoder in modules of their own.
    rules = {rf'^(backbone\.|vit\.)?({old})\b': new for old, new in _ENCODER_PREFIXES.items()}
    rules |= {rf'^(neck\.|decoder\.)?({old})\b': new for old, new in _DECODER_PREFIXES.items()}
    rules |= {rf'(\.blocks\.\d+\.)({old})': rf'\g<1>{new}' for old, new in _BLOCK_LAYERS.items()}
    state = rename_keys(state, rules)
    for prefix in (_ENCODER, _DECODER):
        if f'{prefix}norm.weight' in state:
            state[f'{prefix}norm_eps'] = torch.tensor(norm_eps or layout.norm_eps)
    for key in [key for key in state if '.query.' in key]:
        parts = [key.replace('.query.', f'.{part}.') for part in ('query', 'key', 'value')]
        if all(part in state for part in parts):
            state[key.replace('.query.', '.qkv.')] = torch.cat([state.pop(part) for part in parts])
    if (key := _PATCHES + 'projection.weight') in state:  # Ours is linear, not a convolution.
        state[key] = state[key].permute(0, 2, 3, 1).flatten(1)
    if (key := 'mim_head.mask_token') in state:
        state[key] = state[key].flatten()
    if (key := 'mim_head.positions') in state:
        state['mim_head.class_position'], state[key] = _split_positions(state[key], source)
    if (key := _PATCHES + 'positions') in state:
        class_position, state[key] = _split_positions(state[key], source)
        if (key := _PATCHES + 'class_token') in state:  # Our class token includes its position.
            state[key] = state[key].flatten() + class_position
    return state
