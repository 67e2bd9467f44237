"""MMEngine's bare `torch.load` refuses its own files from torch 2.6 on, and is unsafe before."""

import hashlib
import io
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.runner import checkpoint

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.errors import InputError


def download(url: str) -> Path:
    """Fetch `url` into torch's cache, once. The final rename is atomic, so ranks may race."""
    digest = hashlib.sha256(url.encode()).hexdigest()[:8]
    path = Path(torch.hub.get_dir(), 'checkpoints', f'{digest}-{Path(urlparse(url).path).name}')
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path))
        except OSError as error:
            raise InputError(
                f'{url} cannot be downloaded ({error}). On a node with no network, fetch it '
                'elsewhere and give the path of the file.'
            ) from error
    return path


def load_safely(path: str | Path, map_location: Any = None, lazily: bool = False) -> Any:
    content = load_pickle(path, map_location, lazily)
    if isinstance(content, dict) and isinstance(content.get('meta'), dict):
        # `Runner.resume` would execute this text, which only MMCV 1.x wrote.
        content['meta'].pop('config', None)
    return content


class _TorchWithSafeLoad:
    """Stands in for torch in MMEngine's loaders, each of which calls `torch.load` itself."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def load(self, source: str | io.BytesIO, map_location: Any = None) -> Any:
        if not isinstance(source, io.BytesIO):
            return load_safely(source, map_location)
        with NamedTemporaryFile(prefix='downloaded-checkpoint-') as file:
            file.write(source.getbuffer())
            file.flush()
            return load_safely(file.name, map_location)


def _load_url(url: str, map_location: Any = None, **_: Any) -> Any:
    return load_safely(download(url), map_location)


def apply() -> bool:
    checkpoint.torch = _TorchWithSafeLoad()
    checkpoint.load_url = _load_url
    return True
