"""Reads pickles and torch files against an allow-list, so that a file cannot run code.

torch's own `weights_only=True` is unsafe before 2.6, and refuses MMEngine's checkpoints.
"""

import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

from vlc_mm.errors import InputError

_STATISTICS = ('min', 'max', 'current', 'mean')
_HISTORY_METHODS = [f'HistoryBuffer.{name}' for name in _STATISTICS]
# The classes and functions that a file may name, by module.
_ALLOWED = {
    'builtins': {'set', 'frozenset', 'list', 'dict', 'tuple', 'int', 'float', 'complex', 'slice'},
    '_codecs': {'encode'},
    'argparse': {'Namespace'},
    'collections': {'OrderedDict', 'defaultdict', 'Counter'},
    'pathlib': {'PosixPath', 'PurePosixPath'},
    'numpy': {'ndarray', 'dtype'},
    'numpy.core.multiarray': {'_reconstruct', 'scalar'},
    'numpy._core.multiarray': {'_reconstruct', 'scalar'},
    'numpy.core.numeric': {'_frombuffer'},
    'numpy._core.numeric': {'_frombuffer'},
    'torch': {'Size', 'device'},
    'torch._utils': {'_rebuild_tensor', '_rebuild_tensor_v2', '_rebuild_parameter'},
    'mmengine.config.config': {'ConfigDict'},
    'mmengine.logging.history_buffer': {'HistoryBuffer', *_HISTORY_METHODS},
}
# The VLC authors' files hold these packages' objects beside the weights. They load as stubs.
_STUBBED_PACKAGES = ('pytorch_lightning', 'lightning', 'lightning_fabric', 'sacred')


class _Stub(dict):
    """Stands in for a class: it keeps a mapping's items, and does nothing else."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **_: Any) -> None:
        super().__init__(*(arg for arg in args[:1] if isinstance(arg, dict)))

    def __setstate__(self, state: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass

    append = extend


class _RefusedError(pickle.UnpicklingError):
    """The file names something that is not on the allow-list."""


def _get_history_statistic(owner: object, name: str) -> Any:
    """Stand in for `getattr`, by which MMEngine's log history pickles its methods."""
    if owner is not HistoryBuffer or name not in _STATISTICS:
        raise _RefusedError(f'getattr(..., {name!r})')
    return getattr(HistoryBuffer, name)


def _is_trusted_by_user(module: str, name: str) -> bool:
    """Return whether the user passed this class to `torch.serialization.add_safe_globals`."""
    trusted: list = getattr(torch.serialization, 'get_safe_globals', list)()
    classes = [item for item in trusted if isinstance(item, type)]
    return any((cls.__module__, cls.__qualname__) == (module, name) for cls in classes)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = 'builtins' if module == '__builtin__' else module
        if (module, name) == ('builtins', 'getattr'):
            return _get_history_statistic
        if (module, name) == ('builtins', 'bytes'):
            return bytes
        if module == 'torch' and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if np.__version__.startswith('1.'):  # The file may come from NumPy 2, which renamed this.
            module = module.replace('numpy._core.', 'numpy.core.')
        if name in _ALLOWED.get(module, ()) or _is_trusted_by_user(module, name):
            return super().find_class(module, name)
        if module.partition('.')[0] in _STUBBED_PACKAGES:
            return type(name, (_Stub,), {})
        raise _RefusedError(f'{module}.{name}')


def _load(file: IO[bytes], **options: Any) -> Any:
    return _Unpickler(file, **options).load()


# What `torch.load` takes as its `pickle_module`.
_PICKLE_MODULE = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load)


def _is_torch_file(path: Path) -> bool:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # torch.load would hand such an archive to the TorchScript interpreter.
            if any(name.endswith('constants.pkl') for name in archive.namelist()):
                raise _RefusedError('a TorchScript program')
        return True
    with path.open('rb') as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, 'little') in file.read(32)


def load_pickle(path: str | Path, map_location: Any = 'cpu', lazily: bool = False) -> Any:
    """Read a plain pickle (Python 2's too) or a `torch.save` file without running its code.

    Args:
        path: The file.
        map_location: As in `torch.load`.
        lazily: Memory-map a torch file, so that each tensor is read only when it is used.

    Raises:
        InputError: If the file is unreadable or damaged, or names anything off the allow-list.
    """
    path = Path(path)
    try:
        if _is_torch_file(path):
            mapped = lazily and zipfile.is_zipfile(path)
            return torch.load(
                str(path), map_location, _PICKLE_MODULE, weights_only=False, mmap=mapped
            )
        with path.open('rb') as file:
            return _load(file, encoding='utf-8', errors='replace')
    except _RefusedError as error:
        raise InputError(
            f'{path} holds {error}, and loading that could run code. Save the file again with '
            'plain data and tensors only, or, for a class that you trust, call '
            'torch.serialization.add_safe_globals first (torch 2.4 or later).'
        ) from None
    except (OSError, MemoryError) as error:
        raise InputError(f'{path} cannot be read: {error}. Check the path and the file.') from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f'{path} is cut short, damaged or not a pickle ({type(error).__name__}). '
            'Check the path, or copy the file again.'
        ) from error
