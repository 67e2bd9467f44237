"""Finds NaN and infinite values in training, and explains them when a run diverges."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from mmengine.runner import Runner
from torch import Tensor


def compute_gradient_norm(model: torch.nn.Module) -> Tensor:
    """Return the L2 norm of all gradients. It is not finite if any gradient is not."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.stack(torch._foreach_norm(gradients)).norm() if gradients else torch.zeros(())


def _find_nonfinite(tensors: Iterable[tuple[str, Tensor | None]]) -> str | None:
    return next((name for name, t in tensors if t is not None and not t.isfinite().all()), None)


def find_nonfinite_weight(model: torch.nn.Module) -> str | None:
    """Return the name of the first parameter that holds a NaN or an infinity, if any."""
    return _find_nonfinite(model.named_parameters())


def describe_nonfinite(logs: dict[str, float]) -> str:
    """Say which of a skipped update's logged values are not finite."""
    faults = [f'{name} is {value}' for name, value in logs.items() if not math.isfinite(value)]
    return ', '.join(faults) or 'the losses are finite but the gradient is not'


def diagnose(runner: Runner, logs: dict[str, float], streak: int, batch: Any) -> str:
    """Write the error message for a diverged run. Call this before the gradients are cleared.

    Args:
        runner: The run.
        logs: The last update's logged values.
        streak: How many updates in a row were not finite.
        batch: A micro-batch of the last update, from which a few images are named.
    """
    parameters = list(runner.model.named_parameters())
    magnitudes = {name: float(p.detach().abs().max()) for name, p in parameters}
    largest = max(magnitudes, key=lambda name: (math.isnan(magnitudes[name]), magnitudes[name]))
    lr = max(group['lr'] for group in runner.optim_wrapper.optimizer.param_groups)
    precision = getattr(runner.optim_wrapper, 'cast_dtype', None) or 'default precision'
    clues = [describe_nonfinite(logs)]
    clues.append(f'the largest weight is {magnitudes[largest]:.3g}, in {largest}')
    if culprit := _find_nonfinite((n, p.grad) for n, p in reversed(parameters)):
        clues.append(f'the last gradient that is not finite is that of {culprit}')
    clues.append(f'the learning rate is {lr:.3g}, in {precision}')
    samples = batch.get('data_samples') if isinstance(batch, dict) else None
    if images := [sample.img_path for sample in samples or () if 'img_path' in sample]:
        clues.append(f'the update held {", ".join(images[:3])}')
    return (
        f'Training has diverged: {streak} update(s) in a row, up to update {runner.iter + 1}, were '
        f'not finite. In the last, {"; ".join(clues)}. Resume from an earlier checkpoint with a '
        'lower optim_wrapper.optimizer.lr, with optim_wrapper.clip_grad, or in bfloat16 or float32.'
    )
