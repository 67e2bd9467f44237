"""Hashes that name cached results, so that a cache is reused only while its inputs are unchanged.

These hashes are in the names of users' caches. Changing what is hashed invalidates them all.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from vlc_mm.checkpoints import metadata
from vlc_mm.datasets.images import ByteRange
from vlc_mm.heartbeat import beat


def compute_digest(*settings: object, model: nn.Module | None = None) -> str:
    """Hash the `repr` of `settings`, and the weights of `model` if given, into 16 hex digits."""
    digest = hashlib.blake2b(repr(settings).encode(), digest_size=8)
    state_dict = model.state_dict() if model else {}
    for name, tensor in state_dict.items():
        if not name.endswith(metadata.KEY):
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _count_image_bytes(record: dict) -> int:
    if (stored := record.get('img_stored')) is not None:
        return stored.size if isinstance(stored, ByteRange) else len(stored)
    return os.path.getsize(record['img_path']) if os.path.isfile(record['img_path']) else 0


def _read_image_bytes(record: dict) -> bytes:
    stored = record.get('img_stored')
    try:
        if isinstance(stored, ByteRange):
            return stored.read()
        return stored or Path(record['img_path']).read_bytes()
    except OSError:
        return b''


def compute_images_digest(records: Sequence[dict]) -> str:
    """Hash the file names and sizes of the records' images, and the first image's bytes.

    Folders and modification times are left out, because they change when data is copied.
    """
    files = []
    for record in records:
        files.append((Path(record['img_path']).name, _count_image_bytes(record)))
        beat()  # On a busy network disk, the sizes of a whole data set can take many minutes.
    return compute_digest(files, _read_image_bytes(records[0]))
