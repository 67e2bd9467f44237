"""Stores a frozen encoder's features of a list of images or texts, in shards on disk."""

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
    """The features of a list of images or texts, stored in files of `SHARD_SIZE` rows each.

    The row of an unreadable image is filled with NaN. The row of a text is padded with zeros to the
    length of the longest text in its file.

    Attributes:
        shards: The `.npy` files, each a float16 array of shape (rows, tokens, channels).
    """

    shards: list[Path]

    def has_shard(self, shard: int) -> bool:
        """Return whether the shard of this number exists and is intact."""
        try:
            np.load(self.shards[shard], mmap_mode='r')
        except (OSError, ValueError, EOFError):
            return False
        return True

    def write(self, shard: int, features: Sequence[Tensor | None]) -> None:
        """Write one shard atomically, clamping the values to float16's range.

        Args:
            shard: The shard's number.
            features: For each item a CPU tensor of shape (tokens, channels), or None if unreadable.
        """
        shape = next((row.shape for row in features if row is not None), (1, 1))
        rows = [torch.full(shape, torch.nan) if row is None else row for row in features]
        limit = torch.finfo(torch.float16).max
        halves = [row.float().clamp(-limit, limit).half() for row in rows]
        with atomic_write(self.shards[shard]) as file:
            np.save(file, pad_sequence(halves, batch_first=True).numpy())

    def read(self, index: int, path: str) -> Tensor:
        """Return one item's features, as a float16 tensor of shape (tokens, channels).

        Args:
            index: The item's position in the whole list.
            path: The image's path, for the error message.

        Raises:
            UnreadableImageError: If the image could not be read when the shard was written.
        """
        shard, row = divmod(index, SHARD_SIZE)
        features = np.array(np.load(self.shards[shard], mmap_mode='r')[row])
        if np.isnan(features[0, 0]):
            reason = 'could not be read when its features were cached'
            raise UnreadableImageError.of(path, reason, 'Replace it, or remove its records')
        return torch.from_numpy(features)
