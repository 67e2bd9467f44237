"""The micro-batches of each update, the same whatever the ranks, workers and restarts."""

import hashlib
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader, Dataset

from vlc_mm.engine.preemption import surviving_signals
from vlc_mm.errors import InputError, UnreadableImageError

_SUBSTITUTES = 100
_LOADER_OPTIONS = (
    *('num_workers', 'pin_memory', 'prefetch_factor'),
    *('timeout', 'multiprocessing_context'),
)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), 'little')


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    torch.default_generator.manual_seed(seed)


class MicroBatch(NamedTuple):
    """`skipped` holds the path and the reason of each image that another sample stands in for."""

    data: Any
    position: int
    size: int
    skipped: list[tuple[str, str]]


class _SeededSamples(Dataset):
    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset = dataset
        self.seed = seed

    def __getitem__(self, draw: tuple[int, int]) -> MicroBatch:
        index, position = draw
        seed_host(derive_seed(self.seed, 'sample', position))
        skipped: list[tuple[str, str]] = []
        while len(skipped) < _SUBSTITUTES:
            try:
                item = self.dataset[index]
            except UnreadableImageError as error:
                skipped.append((error.path, error.reason))
                index = random.randrange(len(self.dataset))
                continue
            if isinstance(item, dict) and isinstance(item.get('data_samples'), BaseDataElement):
                item['data_samples'].set_metainfo({'seed': derive_seed(self.seed, position)})
            return MicroBatch(item, position, 1, skipped)
        raise InputError(
            f'{len(skipped)} images in a row could not be read. The last, {skipped[-1][0]}, '
            f'{skipped[-1][1]}. Check data_root, data_prefix, and that the disk is mounted.'
        )


def _collate(collate: Callable, samples: list[MicroBatch]) -> MicroBatch:
    skipped = [entry for sample in samples for entry in sample.skipped]
    data = collate([sample.data for sample in samples])
    return MicroBatch(data, samples[0].position, len(samples), skipped)


class MicroBatchLoader:
    """Stays one update ahead, so that an update can be looked over before it is computed.

    Attributes:
        upcoming: The micro-batches of the next update.
        waited: Seconds spent waiting for the loader during the last update.
    """

    def __init__(self, loader: Any, seed: int, steps: int, updates: int) -> None:
        self.steps = steps
        self.waited = 0.0
        self._batches = iter(
            DataLoader(
                _SeededSamples(loader.dataset, seed),
                batch_sampler=islice(loader.batch_sampler.with_positions(), steps * updates),
                collate_fn=partial(_collate, loader.collate_fn),
                worker_init_fn=surviving_signals(loader.worker_init_fn),
                **{option: getattr(loader, option) for option in _LOADER_OPTIONS},
            )
        )
        self.upcoming: deque[MicroBatch] = deque(islice(self._batches, steps))

    def take_update(self) -> Iterator[MicroBatch]:
        """Each micro-batch is replaced once it has been used, while the device is busy with it."""
        self.waited = 0.0
        for _ in range(self.steps):
            yield self.upcoming.popleft()
            start = time.perf_counter()
            self.upcoming.extend(islice(self._batches, 1))
            self.waited += time.perf_counter() - start
