"""Low-rank adaptation (LoRA) of a backbone's blocks, with MMPretrain's `LoRALinear`.

MMPretrain's `LoRAModel` is not used to apply it. That wrapper renames every weight, and drops all
but the adapters from a checkpoint, which then could not predict on its own.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.logging import print_log
from mmpretrain.models.peft.lora import LoRALinear, LoRAModel
from torch import nn

from vlc_mm.checkpoints.adapters import SCALING
from vlc_mm.errors import InputError

_SETTING = 'model.backbone.lora'
_LAYER_KEYS = ('rank', 'alpha', 'drop_rate')
DEFAULTS = dict(rank=8, alpha=None, drop_rate=0.0, targets='.*', trainable=())


def unwrap_lora_model(backbone: dict) -> dict:
    """Rewrite the config of a `LoRAModel` as that of its `module` with a `lora` argument.

    Any other config is returned as it is.
    """
    if backbone.get('type') not in ('LoRAModel', 'mmpretrain.LoRAModel', LoRAModel):
        return backbone
    rest = {key: value for key, value in backbone.items() if key != 'type'}
    if 'module' not in rest:
        raise InputError(f"A LoRAModel needs the backbone's config as module. Or set {_SETTING}.")
    module, lora = rest.pop('module'), dict(alpha=1, rank=0, targets=[])  # Its defaults.
    lora.update({key: rest.pop(key) for key in DEFAULTS if key in rest})
    return {**module, **rest, 'lora': lora}  # `image_size` puts `img_size` on the wrapper.


def _to_list(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_keys(config: Any, known: Sequence[str], name: str) -> None:
    if not isinstance(config, dict):
        raise InputError(f'{name} is {config!r}. Give a dict, such as dict(rank=8), or None.')
    if unknown := sorted(set(config) - {*known, '_scope_'}):
        raise InputError(f'{name} has no {unknown[0]}. Its keys are {", ".join(known)}.')


def _adapt_layer(layer: nn.Linear, rank: Any, alpha: Any, drop_rate: Any) -> LoRALinear:
    alpha = rank if alpha is None else alpha
    if type(rank) is not int or rank < 1:
        raise InputError(f'{_SETTING}.rank is {rank!r}. Give a whole number, 1 or more.')
    if type(alpha) not in (int, float) or not 0 < alpha < float('inf'):
        raise InputError(f'{_SETTING}.alpha is {alpha!r}. Give a number above 0.')
    if type(drop_rate) not in (int, float) or not 0 <= drop_rate < 1:
        raise InputError(f'{_SETTING}.drop_rate is {drop_rate!r}. Give a fraction below 1.')
    adapted = LoRALinear(layer, alpha, rank, drop_rate)
    adapted.register_buffer(SCALING, torch.tensor(adapted.scaling))  # So a file can be merged.
    return adapted


def _match(pattern: Any, names: Sequence[str], key: str) -> list[str]:
    """Select `names` as `LoRAModel` does: by a regular expression, or by how they end."""
    try:
        found = [name for name in names if re.fullmatch(pattern, name) or name.endswith(pattern)]
    except (re.error, TypeError):
        found = []
    if not found:
        choices = dict.fromkeys(re.sub(r'\.\d+\b', '.N', name) for name in names)
        raise InputError(
            f'{_SETTING}.{key} has {pattern!r}, which matches nothing. Give the end of a name or '
            f'a regular expression, for some of: {", ".join(choices)}.'
        )
    return found


def _choose_layers(names: Sequence[str], settings: dict) -> dict[str, dict]:
    """Return the rank, alpha and dropout of each layer to adapt. The last target to match wins."""
    if not (targets := _to_list(settings['targets'])):
        raise InputError(f'{_SETTING}.targets is empty. Name a layer, or remove it to adapt all.')
    chosen = {}
    for target in targets:
        target = target if isinstance(target, dict) else {'type': target}
        _check_keys(target, ('type', *_LAYER_KEYS), f'A target of {_SETTING}')
        for name in _match(target.get('type'), names, 'targets'):
            chosen[name] = {key: target.get(key, settings[key]) for key in _LAYER_KEYS}
    return chosen


def apply_lora(
    backbone: nn.Module, lora: dict, pretrained: Sequence[nn.Module], blocks: Sequence[nn.Module]
) -> None:
    """Freeze a backbone's pretrained parts, and add trainable adapters to its blocks, in place.

    Args:
        backbone: The whole backbone, to which the names in `lora` are relative.
        lora: The user's setting. `VLCEncoder` describes its keys.
        pretrained: The parts to freeze.
        blocks: The blocks whose linear layers may be adapted.

    Raises:
        InputError: If a key or value is wrong, or a name matches nothing.
    """
    _check_keys(lora, list(DEFAULTS), _SETTING)
    settings = {**DEFAULTS, **lora}
    modules = dict(backbone.named_modules())
    in_blocks = {module for block in blocks for module in block.modules()}
    linears = [name for name, m in modules.items() if m in in_blocks and isinstance(m, nn.Linear)]
    if not linears:
        raise InputError(f'{_SETTING} is set, but every block is frozen. Lower frozen_stages.')
    # Only what would learn without LoRA can go on learning: a cached stem must stay as it is.
    learning = [name for name, m in modules.items() if any(p.requires_grad for p in m.parameters())]
    kept = [
        n for name in _to_list(settings['trainable']) for n in _match(name, learning, 'trainable')
    ]
    parameters = [p for name in kept for p in modules[name].parameters() if p.requires_grad]
    for part in pretrained:
        part.requires_grad_(False)
    for parameter in parameters:
        parameter.requires_grad_(True)

    chosen = _choose_layers(linears, settings)
    for name, arguments in chosen.items():
        parent, _, child = name.rpartition('.')
        setattr(modules[parent], child, _adapt_layer(modules[name], **arguments))
    trained = sum(p.numel() for p in backbone.parameters() if p.requires_grad)
    total = sum(p.numel() for p in backbone.parameters())
    message = (
        f"LoRA on {len(chosen)} layers: {trained:,} of the backbone's {total:,} weights learn."
    )
    print_log(message, logger='current')
