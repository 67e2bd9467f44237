"""A batch sampler that can start anywhere in a run, for `UpdateTrainLoop`.

To resume, MMEngine's own loop loads and discards every past batch. This sampler computes the
indices at a position directly.
"""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.dist import get_dist_info


class EndlessBatchSampler:
    """Yields this rank's micro-batches from one endless stream of samples.

    Ranks take micro-batches in turn, and one may span two epochs. With MMEngine's `DefaultSampler`
    or `InfiniteSampler`, the stream does not depend on the number of ranks. Any other sampler
    divides the data among the ranks itself.

    The runner passes only `sampler` and `batch_size`, so the loop sets the attributes afterwards.

    Attributes:
        start: The position in the stream at which to begin.
        global_batch_size: Samples in an update, over all ranks.
        accumulation_steps: Micro-batches per rank in an update.
        epoch_length: The length that the sampler reports, in iterations.
    """

    def __init__(self, sampler: Any, batch_size: int) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.rank, self.ranks = get_dist_info()
        self.start = 0
        self.global_batch_size = batch_size * self.ranks
        self.accumulation_steps = 1
        self.epoch_length = max(1, len(sampler) // batch_size)

    @property
    def has_standard_sampler(self) -> bool:
        """Whether the sampler is one of MMEngine's, whose order this class computes itself."""
        return type(self.sampler) in (DefaultSampler, InfiniteSampler)

    def __len__(self) -> int:
        return self.epoch_length

    def __iter__(self) -> Iterator[list[int]]:
        return ([index for index, _ in batch] for batch in self.iter_with_positions())

    def iter_with_positions(self) -> Iterator[list[tuple[int, int]]]:
        """Yield micro-batches of (index in the data set, position in the stream)."""
        indices = self._iter_indices() if self.has_standard_sampler else self._iter_from_sampler()
        for positions in self._iter_positions():
            yield list(zip(islice(indices, len(positions)), positions, strict=True))

    def _iter_positions(self) -> Iterator[range]:
        """Cut each update into near-equal parts, and yield the positions of this rank's parts."""
        size = self.global_batch_size
        parts = self.ranks * self.accumulation_steps
        for first in count(self.start, size):
            for part in range(self.rank, parts, self.ranks):
                yield range(first + size * part // parts, first + size * (part + 1) // parts)

    def _iter_indices(self) -> Iterator[int]:
        """Yield the index at each of this rank's positions. All ranks shuffle an epoch alike."""
        shuffled_epoch = order = None
        for position in chain.from_iterable(self._iter_positions()):
            epoch, offset = divmod(position, len(self.sampler.dataset))
            if self.sampler.shuffle and epoch != shuffled_epoch:
                # RandomState's output is frozen, so a run resumes under another NumPy too.
                generator = np.random.RandomState([self.sampler.seed % 2**32, epoch])
                order = generator.permutation(len(self.sampler.dataset))
                shuffled_epoch = epoch
            yield offset if order is None else int(order[offset])

    def _iter_from_sampler(self) -> Iterator[int]:
        """Yield a custom sampler's indices epoch after epoch, skipping those before `start`."""
        first_epoch, offset = divmod(self.start // self.ranks, len(self.sampler))
        if isinstance(self.sampler, InfiniteSampler):
            first_epoch, offset = 0, self.start // self.ranks
        for epoch in count(first_epoch):
            if hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            yield from islice(self.sampler, offset, None)
            offset = 0
