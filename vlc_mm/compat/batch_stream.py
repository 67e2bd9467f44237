"""On resume, MMEngine's iteration loop decodes every past batch. This computes where to go on."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.dist import get_dist_info


class EndlessBatchSampler:
    """This rank's batches of one endless stream of samples, from position `start` on.

    Ranks take whole batches in turn, and a batch may span two epochs. With MMEngine's own samplers
    the stream does not depend on the number of ranks; any other sampler divides the data itself.
    """

    def __init__(self, sampler: Any, batch_size: int) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.rank, self.ranks = get_dist_info()
        self.start = 0
        self.epoch_length = max(1, len(sampler) // batch_size)

    def __len__(self) -> int:
        return self.epoch_length

    def __iter__(self) -> Iterator[list[int]]:
        return ([index for index, _ in batch] for batch in self.with_positions())

    def with_positions(self) -> Iterator[list[tuple[int, int]]]:
        """Batches of (index in the data set, position in the stream)."""
        standard = type(self.sampler) in (DefaultSampler, InfiniteSampler)
        indices = self._shared_order() if standard else self._samplers_order()
        draws = zip(indices, self._positions(), strict=False)
        while True:
            yield list(islice(draws, self.batch_size))

    def _positions(self) -> Iterator[int]:
        size = self.batch_size
        for first in count(self.start + self.rank * size, self.ranks * size):
            yield from range(first, first + size)

    def _shared_order(self) -> Iterator[int]:
        size, current, order = len(self.sampler.dataset), None, None
        for position in self._positions():
            epoch, offset = divmod(position, size)
            if self.sampler.shuffle and epoch != current:
                # RandomState's output is frozen, so a run resumes under another NumPy too.
                generator = np.random.RandomState([self.sampler.seed % 2**32, epoch])
                current, order = epoch, generator.permutation(size)
            yield offset if order is None else int(order[offset])

    def _samplers_order(self) -> Iterator[int]:
        first_epoch, offset = divmod(self.start // self.ranks, len(self.sampler))
        if isinstance(self.sampler, InfiniteSampler):
            first_epoch, offset = 0, self.start // self.ranks
        for epoch in count(first_epoch):
            if hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            yield from islice(self.sampler, offset, None)
            offset = 0
