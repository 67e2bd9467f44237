"""Keeps the ranks of a test together. In validation, `PreemptionHook`'s checks do that."""

from typing import Any

import torch
from mmengine.dist import all_reduce, barrier
from mmengine.hooks import Hook
from mmengine.runner import Runner

_INTERVAL = 20


class TestPacingHook(Hook):
    """Makes the ranks meet every few batches.

    Over a long test, a fast rank could otherwise end so far ahead that its wait for the results
    would outlast the timeout of a collective.
    """

    def before_test_epoch(self, runner: Runner) -> None:
        """Find how many batches every rank has."""
        batches = torch.tensor(len(runner.test_dataloader))
        all_reduce(batches, 'min')
        self._common_batches = int(batches)

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Wait for the other ranks, if that is due."""
        if batch_idx % _INTERVAL == 0 and batch_idx < self._common_batches:
            barrier()
