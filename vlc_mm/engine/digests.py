"""Names for stored work, which change with anything that the work depends on."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from vlc_mm.checkpoints import description


def digest_of(*settings: object, model: nn.Module | None = None) -> str:
    digest = hashlib.blake2b(repr(settings).encode(), digest_size=8)
    for name, tensor in model.state_dict().items() if model else ():
        if not name.endswith(description.KEY):
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def names_and_sizes(paths: Iterable[str]) -> list[tuple[str, int]]:
    """Not folders or dates, which change when data is copied to a node."""
    return [(Path(path).name, os.path.isfile(path) and os.path.getsize(path)) for path in paths]
