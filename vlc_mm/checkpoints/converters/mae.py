"""MAE's three layouts, renamed to ours."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from vlc_mm.errors import InputError

StateDict = dict[str, Tensor]

_ENCODER, _DECODER = 'backbone.transformer.', 'mim_head.transformer.'
_PATCHES = 'backbone.patch_embed.'


@dataclass(frozen=True)
class Layout:
    """`marker` is a key that only this layout has. All names are regular expressions.

    `prefixes` rename the start of a key, and `layers` what follows a block's number.
    """

    name: str
    marker: str
    prefixes: dict[str, str]
    layers: dict[str, str]
    norm_eps: float = 1e-6


_HEAD = {
    'decoder_embed': 'mim_head.embed',
    'mask_token': 'mim_head.mask_token',
    'decoder_pos_embed': 'mim_head.positions',
    'decoder_pred': 'mim_head.predict',
    'decoder_(blocks|layers|encoder.layer)': _DECODER + 'blocks',
    'decoder_norm': _DECODER + 'norm',
}
LAYOUTS = (
    Layout(
        "Meta's MAE",
        marker=r'patch_embed\.proj\.weight',
        prefixes={
            'cls_token': _PATCHES + 'class_token',
            'pos_embed': _PATCHES + 'positions',
            'patch_embed.proj': _PATCHES + 'projection',
            'blocks': _ENCODER + 'blocks',
            'norm': _ENCODER + 'norm',
            **_HEAD,
        },
        layers={r'(attn|mlp)\.': ''},
    ),
    Layout(
        "MMPretrain's MAE",
        marker=r'(backbone\.)?layers\.0\.ffn\.layers\.1\.weight',
        prefixes={
            '(backbone.)?cls_token': _PATCHES + 'class_token',
            '(backbone.)?pos_embed': _PATCHES + 'positions',
            '(backbone.)?patch_embed.projection': _PATCHES + 'projection',
            '(backbone.)?layers': _ENCODER + 'blocks',
            '(backbone.)?ln1': _ENCODER + 'norm',
            'neck.ln1': _DECODER + 'norm',
            **{f'neck.{theirs}': ours for theirs, ours in _HEAD.items()},
        },
        layers={r'attn\.': '', 'ln': 'norm', 'ffn.layers.0.0': 'fc1', 'ffn.layers.1': 'fc2'},
    ),
    Layout(
        "transformers' MAE",
        marker=r'(vit\.)?embeddings\.patch_embeddings\.projection\.weight',
        prefixes={
            '(vit.)?embeddings.cls_token': _PATCHES + 'class_token',
            '(vit.)?embeddings.position_embeddings': _PATCHES + 'positions',
            '(vit.)?embeddings.patch_embeddings.projection': _PATCHES + 'projection',
            '(vit.)?(encoder.layer|layers)': _ENCODER + 'blocks',
            '(vit.)?layernorm': _ENCODER + 'norm',
            **{f'decoder.{theirs}': ours for theirs, ours in _HEAD.items()},
        },
        layers={
            'attention.(attention.query|q_proj)': 'query',
            'attention.(attention.key|k_proj)': 'key',
            'attention.(attention.value|v_proj)': 'value',
            'attention.(output.dense|o_proj)': 'proj',
            'intermediate.dense|mlp.fc1': 'fc1',
            'output.dense|mlp.fc2': 'fc2',
            'layernorm_before': 'norm1',
            'layernorm_after': 'norm2',
        },
        norm_eps=1e-12,
    ),
)


def recognise(state: StateDict) -> Layout | None:
    for layout in LAYOUTS:
        if any(re.fullmatch(layout.marker, key) for key in state):
            return layout
    return None


def _rename(key: str, layout: Layout) -> str:
    for theirs, ours in layout.prefixes.items():
        if match := re.match(rf'(?:{theirs})(?=\.|$)', key):
            key = ours + key[match.end() :]
            break
    if block := re.fullmatch(r'(.*\.blocks\.\d+\.)(.*)', key):
        for theirs, ours in layout.layers.items():
            if match := re.match(theirs, block[2]):
                return block[1] + ours + block[2][match.end() :]
    return key


def _split_table(table: Tensor, source: str) -> tuple[Tensor, Tensor]:
    """The class token's position, and the patches' as `(rows, columns, D)`."""
    side = math.isqrt(table.shape[-2] - 1)
    if table.ndim != 3 or side**2 != table.shape[1] - 1:
        raise InputError(
            f'{source} has a position table of shape {[*table.shape]}, not a class token and a '
            'square grid. Give an MAE checkpoint.'
        )
    return table[0, 0], table[0, 1:].unflatten(0, (side, side))


def convert(state: StateDict, layout: Layout, source: str, norm_eps: float | None) -> StateDict:
    """`norm_eps` is the one that the source's config states, if it has a config."""
    state = {_rename(key, layout): value for key, value in state.items()}
    for stack in (_ENCODER, _DECODER):
        if f'{stack}norm.weight' in state:
            state[f'{stack}norm_eps'] = torch.tensor(norm_eps or layout.norm_eps)
    for key in [key for key in state if '.query.' in key]:
        parts = [key.replace('.query.', f'.{part}.') for part in ('query', 'key', 'value')]
        if all(part in state for part in parts):
            state[key.replace('.query.', '.qkv.')] = torch.cat([state.pop(part) for part in parts])
    if (key := _PATCHES + 'projection.weight') in state:
        state[key] = state[key].permute(0, 2, 3, 1).flatten(1)
    if (key := 'mim_head.mask_token') in state:
        state[key] = state[key].flatten()
    if (key := 'mim_head.positions') in state:
        state['mim_head.class_position'], state[key] = _split_table(state[key], source)
    if (key := _PATCHES + 'positions') in state:
        class_position, state[key] = _split_table(state[key], source)
        if (key := _PATCHES + 'class_token') in state:
            state[key] = state[key].flatten() + class_position
    return state
