"""What a checkpoint says about itself.

It is JSON in a byte tensor of the state dict, so it survives every tool that keeps only weights.
A field may be absent, as all but `task`, `encoder` and `tokenizer` are in the earliest files.
"""

import json
from typing import Any

import torch
from torch import Tensor

from vlc_mm.errors import InputError

FORMAT_VERSION = 1
KEY = '_extra_state'
UNDESCRIBED = 'no description'
_UNSTORED = ('init_cfg', 'pretrained', 'pretrained_words', 'train_cfg', 'with_cp', '_scope_')


def pack(room: int = 0, **fields: Any) -> Tensor:
    """Padded to `room` bytes, because EMA expects each entry of a state dict to keep its shape."""
    text = json.dumps({'format_version': FORMAT_VERSION, **fields}, ensure_ascii=False)
    return torch.frombuffer(bytearray(text.encode().ljust(room)), dtype=torch.uint8).clone()


def storable(config: Any) -> Any:
    """A model's config as plain data, without what only starts or economises its training."""
    if isinstance(config, dict):
        keys = sorted(config, key=str)
        return {key: storable(config[key]) for key in keys if key not in _UNSTORED}
    if isinstance(config, list | tuple):
        return [*map(storable, config)]
    if config is None or isinstance(config, str | int | float):
        return config
    return getattr(config, '__name__', None) or str(config)


def unpack(packed: Tensor, source: str = 'The checkpoint') -> dict[str, Any]:
    try:
        fields = json.loads(packed.cpu().to(torch.uint8).numpy().tobytes())
        version = fields['format_version']
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f'{source} has a damaged `{KEY}` entry. If a tool averaged or rescaled the weights, '
            'copy that entry unchanged from the original checkpoint.'
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f'{source} has format version {version}, and this vlc_mm reads up to '
            f'{FORMAT_VERSION}. Upgrade vlc_mm.'
        )
    return fields


def require_task(part: Any, kind: str, source: str) -> None:
    """Refuse weights that were described as of another `kind` than `part`."""
    if kind not in (type(part).__name__, UNDESCRIBED):
        raise InputError(
            f'{source} holds {kind} weights, and the config is for {type(part).__name__}. Use the '
            f'config that trained it, or first train from it with --cfg-options load_from={source}'
        )
