"""Lets MMEngine read its own checkpoints on torch 2.6 and later.

MMEngine calls `torch.load` without `weights_only`. Since torch 2.6 that argument defaults to True,
which refuses the log history in every checkpoint that MMEngine writes.
"""

import io
import pickle
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from mmengine.runner import checkpoint

from vlc_mm.compat.pickles import load_pickle


def load_safely(
    source: str | Path | io.BytesIO, map_location: Any = None, lazily: bool = False
) -> Any:
    """Read a checkpoint against an allow-list, so that none of its code runs, now or on resuming.

    Args:
        source: A file, or the bytes that MMEngine fetched from an object store.
        map_location: As in `torch.load`.
        lazily: Memory-map a file, so that each tensor is read only when it is used. Bytes are
            always read at once.
    """
    if isinstance(source, io.BytesIO):
        with NamedTemporaryFile(prefix='downloaded-checkpoint-') as file:
            file.write(source.getbuffer())
            file.flush()
            return load_safely(file.name, map_location)
    content = load_pickle(source, map_location, lazily)
    if isinstance(content, dict) and isinstance(content.get('meta'), dict):
        # `Runner.resume` would execute `meta['config']` as Python. Only MMCV 1.x wrote it.
        content['meta'].pop('config', None)
    return content


class _TorchProxy:
    """Stands in for `torch` in MMEngine's loaders, so that `torch.load` itself stays unchanged."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def load(self, source: str | io.BytesIO, map_location: Any = None) -> Any:
        """Load as stock MMEngine does where that works. Our own runs always use `load_safely`."""
        try:
            return torch.load(source, map_location=map_location)
        except pickle.UnpicklingError:
            return load_safely(source, map_location)


torch_proxy = _TorchProxy()


def apply() -> bool:
    """Make MMEngine's loaders retry with the allow-list when `torch.load` refuses a file.

    Returns:
        Whether the patch was needed, as for every patch. `vlc-mm doctor` lists those that were.
    """
    checkpoint.torch = torch_proxy
    return True
