"""Greedy, sampled and beam decoding of N sequences for each of B inputs.

A `step` takes the last tokens `(B, N)` and a state, which is a tuple of tensors `(B, N, D)` or at
first None. It returns log-probabilities `(B, N, V)` and the next state. Token 0 starts and ends a
sequence, and pads it. All return tokens `(B, N, T)` and their log-probabilities `(B, N)`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

State = tuple[Tensor, ...] | None
Step = Callable[[Tensor, State], tuple[Tensor, tuple[Tensor, ...]]]


def _unroll(
    step: Step, start: Tensor, length: int, choose: Callable[[Tensor, int], Tensor]
) -> tuple[Tensor, Tensor]:
    tokens, state, chosen = start, None, []
    ended, total = start.bool(), start.float()
    for time in range(length):
        scores, state = step(tokens, state)
        tokens = choose(scores.detach(), time).masked_fill(ended, 0)
        total = total + scores.gather(2, tokens[..., None])[..., 0].masked_fill(ended, 0)
        chosen.append(tokens)
        if (ended := tokens == 0).all():
            break
    return torch.stack(chosen, dim=2), total


def greedy(step: Step, start: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """`start` is zeros `(B, N)`."""
    return _unroll(step, start, length, lambda scores, _: scores.argmax(dim=2))


def draw(scores: Tensor, uniform: Tensor) -> Tensor:
    """A token `(B, N)` for each of `uniform` in [0, 1), by the log-probabilities `(B, N, V)`."""
    below = scores.exp().cumsum(dim=2)
    # The first to reach a positive share never has the probability 0.
    return (below < (1 - uniform[..., None]) * below[..., -1:]).sum(dim=2)


def sampled(step: Step, draws: Tensor) -> tuple[Tensor, Tensor]:
    """From uniform `draws` `(B, N, T)` in [0, 1), so a sequence does not depend on its batch."""
    start = torch.zeros_like(draws[..., 0], dtype=torch.long)
    return _unroll(step, start, draws.shape[2], lambda scores, time: draw(scores, draws[..., time]))


def beam_search(step: Step, start: Tensor, length: int, width: int) -> tuple[Tensor, Tensor]:
    """The likeliest found, best first. `start` is zeros `(B, 1)`."""
    tokens, state, total = start[..., None], None, start.float()
    for time in range(length):
        scores, state = step(tokens[..., -1], state)
        if time:  # An ended sequence stays in the beam as it is.
            stay = torch.full_like(scores[0, 0], -torch.inf).index_fill(0, start[0], 0)
            scores = torch.where(tokens[..., -1:] == 0, stay, scores)
        options = (total[..., None] + scores).flatten(1)
        total, best = options.topk(min(width, options.shape[1]), dim=1)
        parent, token = (best // scores.shape[2])[..., None], (best % scores.shape[2])[..., None]
        tokens = torch.cat([tokens.take_along_dim(parent, dim=1), token], dim=2)
        state = tuple(part.take_along_dim(parent, dim=1) for part in state)
        if ((token[..., 0] == 0) | total.isinf()).all():
            break
    return tokens[..., 1:], total
