"""Keeps tiny models on one CPU thread, where more threads would slow them down."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_TINY_MODEL_PARAMETERS = 1_000_000


@contextmanager
def limit_threads(model: nn.Module) -> Iterator[None]:
    """Run a tiny model on one thread, unless `OMP_NUM_THREADS` is set.

    Its operations take microseconds, and the threads synchronize after each one. If another program
    takes a core, each of those waits for the OS scheduler, and training is over ten times slower.
    """
    previous = torch.get_num_threads()
    is_tiny = sum(weight.numel() for weight in model.parameters()) < _TINY_MODEL_PARAMETERS
    if not is_tiny or 'OMP_NUM_THREADS' in os.environ:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
