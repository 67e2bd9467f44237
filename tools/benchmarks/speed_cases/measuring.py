"""Time the candidates of a comparison in turn, and measure their memory and FLOPs."""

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

from vlc_mm.compat.old_torch import force_eager, force_math_attention


@dataclass
class Candidate:
    """One implementation of a job, the baseline's or ours, and what has been measured of it.

    Attributes:
        run: Does the job once, given the round's number, which selects the inputs.
        forward: Runs the forward pass alone, for counting FLOPs. If None, they are not counted.
        passes: The job's FLOPs as a multiple of `forward`'s: 3 for a training update.
        held_tensors: Returns the tensors kept between runs, such as weights and optimiser state.
            If None, memory is not measured.
        costs: The peak memory and the FLOPs, once they are measured.
        seconds: The time of each round.
    """

    run: Callable[[int], Any]
    forward: Callable[[int], Any] | None = None
    passes: int = 1
    held_tensors: Callable[[], Iterable[Tensor]] | None = None
    costs: dict[str, Any] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)


def _synchronize(device: torch.device) -> None:
    if device.type == 'cuda':
        torch.cuda.synchronize(device)


def time_interleaved(
    candidates: list[Candidate], rounds: int, device: torch.device, warm_ups: int = 1
) -> None:
    """Time each candidate once a round, and append the times to its `seconds`.

    The order rotates, so that the same candidate does not always run first.
    """
    for number in range(-warm_ups, rounds):
        first = number % len(candidates)
        for candidate in candidates[first:] + candidates[:first]:
            _synchronize(device)
            start = time.perf_counter()
            candidate.run(number + warm_ups)
            _synchronize(device)
            if number >= 0:
                candidate.seconds.append(time.perf_counter() - start)


def compute_quartiles(values: Iterable[float]) -> list[float]:
    """Return the lower quartile, the median and the upper quartile."""
    return np.percentile(list(values), [25, 50, 75]).tolist()


def measure_peak_bytes(candidate: Candidate, device: torch.device) -> int | None:
    """Return the bytes of the held tensors plus the most that one run allocates at a time.

    Memory that the allocator has reserved but not handed out is not counted.
    """
    if candidate.held_tensors is None:
        return None
    held_bytes = sum(
        {t.data_ptr(): t.numel() * t.element_size() for t in candidate.held_tensors()}.values()
    )
    if device.type == 'cuda':
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        candidate.run(0)
        return held_bytes + torch.cuda.max_memory_allocated(device) - before
    with profile(profile_memory=True) as profiler:
        candidate.run(0)
    events = [e for e in profiler.kineto_results.events() if e.name() == '[memory]']
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return held_bytes + max(accumulate(changes, initial=0))


def count_flops(candidate: Candidate) -> float | None:
    """Count the FLOPs of the matrix products and convolutions in one run."""
    if candidate.forward is None:
        return None
    with (
        torch.no_grad(),
        force_eager(),
        force_math_attention(),
        FlopCounterMode(display=False) as counter,
    ):
        candidate.forward(1)
    return candidate.passes * counter.get_total_flops()


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's FLOP/s in the fastest of several large matrix products."""
    size = 8192 if device.type == 'cuda' else 2048
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    out = torch.empty_like(left)
    product = Candidate(lambda _: torch.mm(left, right, out=out))
    time_interleaved([product], 15, device)
    return 2 * size**3 / min(product.seconds)
