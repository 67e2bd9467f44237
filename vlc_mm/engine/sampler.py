"""On resume, MMEngine's iteration loop decodes every past batch. This computes where to go on."""

from collections.abc import Iterator
from itertools import chain, count, islice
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
        self.global_batch_size, self.steps = batch_size * self.ranks, 1
        self.epoch_length = max(1, len(sampler) // batch_size)

    @property
    def is_standard(self) -> bool:
        return type(self.sampler) in (DefaultSampler, InfiniteSampler)

    def __len__(self) -> int:
        return self.epoch_length

    def __iter__(self) -> Iterator[list[int]]:
        return ([index for index, _ in batch] for batch in self.with_positions())

    def with_positions(self) -> Iterator[list[tuple[int, int]]]:
        """Batches of (index in the data set, position in the stream)."""
        indices = self._shared_order() if self.is_standard else self._samplers_order()
        for positions in self._batches():
            yield list(zip(islice(indices, len(positions)), positions, strict=True))

    def _batches(self) -> Iterator[range]:
        size, parts = self.global_batch_size, self.ranks * self.steps
        for first in count(self.start, size):
            for part in range(self.rank, parts, self.ranks):
                yield range(first + size * part // parts, first + size * (part + 1) // parts)

    def _shared_order(self) -> Iterator[int]:
        size, current, order = len(self.sampler.dataset), None, None
        for position in chain.from_iterable(self._batches()):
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
