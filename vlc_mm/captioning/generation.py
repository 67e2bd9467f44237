"""Greedy, sampled and beam decoding of N sequences for each of B inputs.

A `step` takes the last tokens `(B, N)` and a state, which is a tuple of tensors `(B, N, D)` or at
first None. It returns log-probabilities `(B, N, V)` and the next state. Token 0 starts and ends a
sequence, and pads it. All return tokens `(B, N, T)` and their log-probabilities `(B, N)`.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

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


def _without_repeats(scores: Tensor, tokens: Tensor) -> Tensor:
    """Rule out each token that would complete a run of three for the second time."""
    if tokens.shape[2] < 3:
        return scores
    same = (tokens[..., :-2] == tokens[..., -2:-1]) & (tokens[..., 1:-1] == tokens[..., -1:])
    return scores.scatter_add(2, tokens[..., 2:], torch.where(same, -torch.inf, 0).to(scores))


def beam_search(
    step: Step,
    start: Tensor,
    length: int,
    width: int,
    length_penalty: float = 0.0,
    repeats: bool = True,
) -> tuple[Tensor, Tensor]:
    """The best found, first, by log-probability / tokens ** `length_penalty`.

    `start` is zeros `(B, 1)`. Ended sequences are kept apart from the beam, where loops that are
    likelier so far would evict them.
    """
    tokens, state, total = start[..., None], None, start.float()
    found, found_total, merit = start.new_zeros(len(start), 0, length), total[:, :0], total[:, :0]

    def keep(more: Tensor, totals: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
        merits = torch.cat([merit, totals / size**length_penalty], dim=1)
        merits, best = merits.topk(min(width, merits.shape[1]), dim=1)
        every = torch.cat([found, F.pad(more, (0, length - more.shape[2]))], dim=1)
        totals = torch.cat([found_total, totals], dim=1).gather(1, best)
        return every.take_along_dim(best[..., None], dim=1), totals, merits

    for time in range(length):
        scores, state = step(tokens[..., -1], state)
        options = total[..., None] + (scores if repeats else _without_repeats(scores, tokens))
        found, found_total, merit = keep(tokens[..., 1:], options[..., 0], time + 1)
        options, words = options[..., 1:].flatten(1), scores.shape[2] - 1
        total, best = options.topk(min(width, options.shape[1]), dim=1)
        parent, token = (best // words)[..., None], (best % words + 1)[..., None]
        tokens = torch.cat([tokens.take_along_dim(parent, dim=1), token], dim=2)
        state = tuple(part.take_along_dim(parent, dim=1) for part in state)
        if found.shape[1] == width and (total[:, 0] / length**length_penalty < merit[:, -1]).all():
            return found, found_total
    return keep(tokens[..., 1:], total, length)[:2]
