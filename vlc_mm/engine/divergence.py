"""Finds and explains values that are not finite."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from mmengine.runner import Runner
from torch import Tensor


def gradient_norm(model: torch.nn.Module) -> Tensor:
    """Not finite if any gradient is not."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.stack(torch._foreach_norm(gradients)).norm() if gradients else torch.zeros(())


def _first_not_finite(tensors: Iterable[tuple[str, Tensor | None]]) -> str | None:
    return next((name for name, t in tensors if t is not None and not t.isfinite().all()), None)


def find_nonfinite_weight(model: torch.nn.Module) -> str | None:
    return _first_not_finite(model.named_parameters())


def describe(logs: dict[str, float]) -> str:
    """Which of an update's logged values are not finite."""
    faults = [f'{name} is {value}' for name, value in logs.items() if not math.isfinite(value)]
    return ', '.join(faults) or 'the losses are finite but the gradient is not'


def diagnose(runner: Runner, logs: dict[str, float], streak: int, batch: Any) -> str:
    """Call this before the gradients are cleared."""
    parameters = list(runner.model.named_parameters())
    name, largest = max(((n, float(p.detach().abs().max())) for n, p in parameters), key=_size)
    rate = max(group['lr'] for group in runner.optim_wrapper.optimizer.param_groups)
    precision = getattr(runner.optim_wrapper, 'cast_dtype', None) or 'default precision'
    facts = [describe(logs), f'the largest weight is {largest:.3g}, in {name}']
    if culprit := _first_not_finite((n, p.grad) for n, p in reversed(parameters)):
        facts.append(f'the last gradient that is not finite is that of {culprit}')
    facts.append(f'the rate is {rate:.3g}, in {precision}')
    samples = batch.get('data_samples') or () if isinstance(batch, dict) else ()
    if images := [sample.img_path for sample in samples if 'img_path' in sample]:
        facts.append(f'the update held {", ".join(images[:3])}')
    return (
        f'Training has diverged: {streak} update(s) in a row, up to update {runner.iter + 1}, were '
        f'not finite. In the last, {"; ".join(facts)}. Resume from an earlier checkpoint with a '
        'lower optim_wrapper.optimizer.lr, with optim_wrapper.clip_grad, or in bfloat16 or float32.'
    )


def _size(entry: tuple[str, float]) -> float:
    return math.inf if math.isnan(entry[1]) else entry[1]
