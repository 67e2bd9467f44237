"""MMEngine counts micro-batches as iterations, so accumulating shortens every schedule."""

from collections.abc import Iterable
from typing import Any

import torch
from mmengine.optim import OptimWrapper


def count_in_updates(
    optim_wrapper: OptimWrapper, model: torch.nn.Module, steps: int, done: int, total: int
) -> None:
    """Make `optim_wrapper` update every `steps` micro-batches, `done` of `total` updates in."""
    optim_wrapper._accumulative_counts = steps
    optim_wrapper.initialize_count_status(model, done * steps, total * steps)


def run_update(model: Any, optim_wrapper: OptimWrapper, batches: Iterable) -> dict[str, Any]:
    """Train on the micro-batches of one update, and return the mean of what they log."""
    totals: dict[str, Any] = {}
    steps = 0
    for batch in batches:
        steps += 1
        for name, value in model.train_step(batch, optim_wrapper=optim_wrapper).items():
            totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach()
    return {name: total / steps for name, total in totals.items()}
