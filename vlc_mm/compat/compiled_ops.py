"""Lets MMDetection be imported with mmcv-lite, which lacks the compiled ops that it imports."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NoReturn


def _raise_missing_op(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f'The op `{name}` is compiled, and mmcv-lite has no compiled ops. '
        'Replace mmcv-lite with a full build of mmcv to use it.'
    )


def _load_placeholder(name: str, funcs: Sequence[str]) -> SimpleNamespace:
    return SimpleNamespace(**{op: partial(_raise_missing_op, op) for op in funcs})


def apply() -> bool:
    """Replace the missing ops with placeholders that raise when called. vlc_mm calls none."""
    if find_spec('mmcv._ext') is not None:
        return False
    from mmcv.utils import ext_loader

    ext_loader.load_ext = _load_placeholder
    return True
