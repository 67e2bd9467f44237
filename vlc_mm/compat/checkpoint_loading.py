"""MMEngine's bare `torch.load` refuses its own files from torch 2.6 on, and is unsafe before."""

import hashlib
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.runner.checkpoint import CheckpointLoader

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


def load_from_local(filename: str, map_location: Any = None) -> Any:
    return load_pickle(Path(filename).expanduser(), map_location)


def load_from_http(filename: str, map_location: Any = None) -> Any:
    return load_pickle(download(filename), map_location)


def apply() -> None:
    CheckpointLoader.register_scheme('', load_from_local, force=True)
    CheckpointLoader.register_scheme(('http://', 'https://'), load_from_http, force=True)
