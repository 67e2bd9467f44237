"""A fixed encoder's features of a list of images or texts, in shards on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlc_mm.errors import UnreadableImageError
from vlc_mm.files import atomic_write

# It goes into each shard's name, so a shard of another version is never read.
FORMAT_VERSION = 1
SHARD_SIZE = 256


@dataclass(frozen=True)
class FeatureStore:
    """Each of `shards` is an `.npy` of `(rows, L, C)` in fp16.

    An unreadable image's row is NaN, and a text's row is padded with zeros.
    """

    shards: list[Path]

    def has(self, shard: int) -> bool:
        try:
            np.load(self.shards[shard], mmap_mode='r')
        except (OSError, ValueError, EOFError):
            return False
        return True

    def write(self, shard: int, features: Sequence[Tensor | None]) -> None:
        shape = next((each.shape for each in features if each is not None), (1, 1))
        rows = [torch.full(shape, torch.nan) if each is None else each for each in features]
        limit = torch.finfo(torch.float16).max
        halves = [row.float().clamp(-limit, limit).half() for row in rows]
        with atomic_write(self.shards[shard]) as file:
            np.save(file, pad_sequence(halves, batch_first=True).numpy())

    def read(self, index: int, path: str) -> Tensor:
        shard, row = divmod(index, SHARD_SIZE)
        features = np.array(np.load(self.shards[shard], mmap_mode='r')[row])
        if np.isnan(features[0, 0]):
            reason = 'could not be read when its features were cached'
            raise UnreadableImageError.of(path, reason, 'Replace it, or remove its records')
        return torch.from_numpy(features)
