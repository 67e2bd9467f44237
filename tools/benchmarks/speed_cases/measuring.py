"""Times sides of a comparison in turn, and measures their memory and arithmetic."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from vlc_mm.compat.old_torch import uncompiled, unfused_attention


@dataclass
class Side:
    """One way to do a job.

    Attributes:
        run: Does the job once, on the inputs of the round that it is given.
        forward: Its forward pass alone, if that is to be counted `passes` times in place of `run`.
        held: The tensors that it keeps between runs: weights, and an optimiser's state.
    """

    run: Callable[[int], Any]
    forward: Callable[[int], Any] | None = None
    passes: int = 1
    held: Callable[[], Iterable[Tensor]] | None = None
    costs: dict[str, Any] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)


def _wait(device: torch.device) -> None:
    if device.type == 'cuda':
        torch.cuda.synchronize(device)


def interleave(sides: list[Side], rounds: int, device: torch.device, warm_ups: int = 1) -> None:
    """Fills `seconds`. The order turns each round, so that no side always follows another."""
    for number in range(-warm_ups, rounds):
        first = number % len(sides)
        for side in sides[first:] + sides[:first]:
            _wait(device)
            start = time.perf_counter()
            side.run(number + warm_ups)
            _wait(device)
            if number >= 0:
                side.seconds.append(time.perf_counter() - start)


def quartiles(values: Iterable[float]) -> list[float]:
    return np.percentile(list(values), [25, 50, 75]).tolist()


def peak_bytes(side: Side, device: torch.device) -> int | None:
    """What it holds, and the most that its run's tensors add. The allocator's slack is left out."""
    if side.held is None:
        return None
    held = sum({t.data_ptr(): t.numel() * t.element_size() for t in side.held()}.values())
    if device.type == 'cuda':
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        side.run(0)
        return held + torch.cuda.max_memory_allocated(device) - before
    with profile(profile_memory=True) as profiled:
        side.run(0)
    events = [e for e in profiled.kineto_results.events() if e.name() == '[memory]']
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return held + max(accumulate(changes, initial=0))


def flops(side: Side) -> float | None:
    """Of matrix products and convolutions, in the first timed round."""
    if side.forward is None:
        return None
    with (
        torch.no_grad(),
        uncompiled(),
        unfused_attention(),
        FlopCounterMode(display=False) as counter,
    ):
        side.forward(1)
    return side.passes * counter.get_total_flops()


def product_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second of the fastest of several large matrix products."""
    size = 8192 if device.type == 'cuda' else 2048
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    out = torch.empty_like(left)
    product = Side(lambda _: torch.mm(left, right, out=out))
    interleave([product], 15, device)
    return 2 * size**3 / min(product.seconds)
