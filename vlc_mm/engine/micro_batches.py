"""Loads the micro-batches of each update for `UpdateTrainLoop`.

Each sample is loaded under a seed derived from its position in the run. Its augmentation is
therefore the same for any number of ranks and workers, and after a restart.
"""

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

from vlc_mm.engine.preemption import make_signal_proof
from vlc_mm.errors import InputError, UnreadableImageError

_MAX_SUBSTITUTES = 100
_LOADER_OPTIONS = ('num_workers', 'pin_memory', 'prefetch_factor', 'timeout')


def derive_seed(*parts: object) -> int:
    """Hash `parts` into a 64-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), 'little')


def seed_cpu_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU with a 64-bit seed."""
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    torch.default_generator.manual_seed(seed)


class MicroBatch(NamedTuple):
    """What one rank trains on in one accumulation step.

    Attributes:
        data: The collated samples.
        position: The first sample's position in the run.
        size: The number of samples.
        skipped: The path of each unreadable image that was replaced, with the reason.
        targets: The number of loss terms, if the loader counts them.
    """

    data: Any
    position: int
    size: int
    skipped: list[tuple[str, str]]
    targets: int = 0


class _SeededSamples(Dataset):
    """Loads a sample by (index, position), and replaces it at random if it cannot be read."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset = dataset
        self.seed = seed

    def __getitem__(self, key: tuple[int, int]) -> MicroBatch:
        index, position = key
        seed_cpu_generators(derive_seed(self.seed, 'sample', position))
        skipped: list[tuple[str, str]] = []
        while len(skipped) < _MAX_SUBSTITUTES:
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
    """Loads one update ahead, so that all of an update's data can be inspected before it is used.

    Args:
        loader: A `DataLoader` whose batch sampler is an `EndlessBatchSampler`.
        seed: The run's seed.
        steps: The number of accumulation steps in an update.
        updates: How many updates to load.
        count_targets: Counts the loss terms in a micro-batch's data samples, as soon as it arrives.

    Attributes:
        upcoming: The micro-batches of the next update.
        wait_seconds: Seconds spent waiting for the loader during the last update.
    """

    def __init__(
        self,
        loader: Any,
        seed: int,
        steps: int,
        updates: int,
        count_targets: Callable | None = None,
    ) -> None:
        self.count_targets = count_targets
        self.accumulation_steps = steps
        self.wait_seconds = 0.0
        seeded_loader = DataLoader(
            _SeededSamples(loader.dataset, seed),
            batch_sampler=islice(loader.batch_sampler.iter_with_positions(), steps * updates),
            collate_fn=partial(_collate, loader.collate_fn),
            worker_init_fn=make_signal_proof(loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            **{option: getattr(loader, option) for option in _LOADER_OPTIONS},
        )
        self._batches = iter(seeded_loader)
        self.upcoming: deque[MicroBatch] = deque(map(self._count, islice(self._batches, steps)))

    def _count(self, batch: MicroBatch) -> MicroBatch:
        if self.count_targets is None:
            return batch
        return batch._replace(targets=self.count_targets(batch.data['data_samples']))

    @property
    def upcoming_targets(self) -> int:
        """The number of loss terms in this rank's part of the next update."""
        return sum(batch.targets for batch in self.upcoming)

    def take_update(self) -> Iterator[MicroBatch]:
        """Yield the next update's micro-batches. While the device works on each, load one more."""
        self.wait_seconds = 0.0
        for _ in range(self.accumulation_steps):
            yield self.upcoming.popleft()
            start = time.perf_counter()
            arrived = list(islice(self._batches, 1))
            self.wait_seconds += time.perf_counter() - start
            self.upcoming.extend(map(self._count, arrived))
