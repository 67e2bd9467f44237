"""Gradient accumulation inside one iteration, for `UpdateTrainLoop`.

MMEngine's own accumulation counts each micro-batch as an iteration, which shortens every schedule.
"""

from collections.abc import Iterable
from functools import partial
from operator import mul
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner


def set_accumulation_steps(runner: Runner, steps: int) -> None:
    """Tell the runner's optimizer wrapper that each iteration has `steps` micro-batches."""
    wrapper = runner.optim_wrapper
    wrapper._accumulative_counts = steps
    wrapper.initialize_count_status(runner.model, runner.iter * steps, runner.max_iters * steps)


def accumulate_gradients(
    model: Any, optim_wrapper: OptimWrapper, batches: Iterable[tuple[Any, float]]
) -> dict[str, Any]:
    """Compute the gradients of one update, without stepping the optimizer.

    Args:
        model: A model with MMEngine's `train_step`.
        optim_wrapper: Its optimizer wrapper. Ranks exchange gradients on the last of the wrapper's
            accumulation steps only.
        batches: Each micro-batch, with the weight of its loss.

    Returns:
        The weighted sum of each value that `train_step` logs.
    """
    totals: dict[str, Any] = {}
    # `train_step` calls both of these methods. Shadow them on the instance.
    optim_wrapper.should_update = lambda: False
    try:
        for batch, weight in batches:
            optim_wrapper.scale_loss = partial(mul, weight)
            for name, value in model.train_step(batch, optim_wrapper=optim_wrapper).items():
                totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach() * weight
    finally:
        for method in ('should_update', 'scale_loss'):
            vars(optim_wrapper).pop(method, None)
    return totals
