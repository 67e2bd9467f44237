"""MMDetection imports MMCV's compiled ops, which mmcv-lite lacks. We never call one."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NoReturn


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f'The op `{name}` is compiled, and mmcv-lite has no compiled ops. '
            'Replace mmcv-lite with a full build of mmcv to use it.'
        )

    return refuse


def _load_placeholder(name: str, funcs: Sequence[str]) -> SimpleNamespace:
    return SimpleNamespace(**{op: _refusing(op) for op in funcs})


def apply() -> bool:
    if find_spec('mmcv._ext') is not None:
        return False
    from mmcv.utils import ext_loader

    ext_loader.load_ext = _load_placeholder
    return True
