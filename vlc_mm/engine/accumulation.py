"""MMEngine counts micro-batches as iterations, so accumulating shortens every schedule."""

from collections.abc import Iterable
from functools import partial
from operator import mul
from typing import Any

import torch
from mmengine.optim import OptimWrapper


def count_in_updates(
    optim_wrapper: OptimWrapper, model: torch.nn.Module, steps: int, done: int, total: int
) -> None:
    """Make `optim_wrapper` update every `steps` micro-batches, `done` of `total` updates in."""
    optim_wrapper._accumulative_counts = steps
    optim_wrapper.initialize_count_status(model, done * steps, total * steps)


def accumulate(
    model: Any, optim_wrapper: OptimWrapper, batches: Iterable[tuple[Any, float]]
) -> dict[str, Any]:
    """Compute the gradients of one update, and return the mean of what its micro-batches log.

    Each comes with its weight in that mean. Ranks exchange gradients on the last one alone.
    Stepping is left to the caller.
    """
    totals: dict[str, Any] = {}
    optim_wrapper.should_update = lambda: False
    try:
        for batch, weight in batches:
            optim_wrapper.scale_loss = partial(mul, weight)
            for name, value in model.train_step(batch, optim_wrapper=optim_wrapper).items():
                totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach() * weight
    finally:
        for shadowed in ('should_update', 'scale_loss'):
            vars(optim_wrapper).pop(shadowed, None)
    return totals
