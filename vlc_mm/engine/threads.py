"""Chooses how many CPU threads a run uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_TINY_MODEL = 1_000_000


@contextmanager
def threads_for(model: nn.Module) -> Iterator[None]:
    """Run a tiny model on one thread, unless `OMP_NUM_THREADS` is set.

    Its operations take microseconds, and threads meet after each one. When another program takes a
    core, every meeting waits for the scheduler, and training becomes over ten times slower.
    """
    before = torch.get_num_threads()
    is_tiny = sum(weight.numel() for weight in model.parameters()) < _TINY_MODEL
    if not is_tiny or 'OMP_NUM_THREADS' in os.environ:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
