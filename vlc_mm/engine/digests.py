"""Names for stored work, which change with anything that the work depends on."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from vlc_mm.checkpoints import metadata
from vlc_mm.datasets.images import ByteRange


def digest_of(*settings: object, model: nn.Module | None = None) -> str:
    digest = hashlib.blake2b(repr(settings).encode(), digest_size=8)
    for name, tensor in model.state_dict().items() if model else ():
        if not name.endswith(metadata.KEY):
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _size(record: dict) -> int:
    if (stored := record.get('img_stored')) is not None:
        return stored.size if isinstance(stored, ByteRange) else len(stored)
    return os.path.getsize(record['img_path']) if os.path.isfile(record['img_path']) else 0


def _content(record: dict) -> bytes:
    stored = record.get('img_stored')
    try:
        return (
            stored.read()
            if isinstance(stored, ByteRange)
            else stored or Path(record['img_path']).read_bytes()
        )
    except OSError:
        return b''


def digest_of_images(records: Sequence[dict]) -> str:
    """By names, sizes and the first one's bytes. Folders and dates change when data is copied."""
    facts = [(Path(record['img_path']).name, _size(record)) for record in records]
    return digest_of(facts, _content(records[0]))
