"""On resume, MMEngine's iteration loop decodes every past batch. This skips indices instead."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from mmengine.dataset import InfiniteSampler


class EndlessBatchSampler:
    """Full batches from `sampler`, epoch after epoch, starting `skipped` batches in.

    A batch may span two epochs, so that no update is short and no sample is dropped.
    """

    def __init__(self, sampler: Any, batch_size: int) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.skipped = 0
        self.epoch_length = max(1, len(sampler) // batch_size)

    def __len__(self) -> int:
        return self.epoch_length

    def __iter__(self) -> Iterator[list[int]]:
        indices = self._indices(self.skipped * self.batch_size)
        while True:
            yield list(islice(indices, self.batch_size))

    def _indices(self, start: int) -> Iterator[int]:
        never_ends = isinstance(self.sampler, InfiniteSampler)
        first_epoch, offset = (0, start) if never_ends else divmod(start, len(self.sampler))
        for epoch in count(first_epoch):
            if hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            yield from islice(self.sampler, offset, None)
            offset = 0
