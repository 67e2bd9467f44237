"""Greedy search, sampling and beam search, for N sequences from each of B inputs.

These functions know the decoder only as a `Step`. It takes the previous tokens `(B, N)` and a
state, which is None at first and then a tuple of tensors `(B, N, D)`. It returns log-probabilities
`(B, N, V)` over the vocabulary, and the next state. Token 0 starts, ends and pads a sequence.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

State = tuple[Tensor, ...] | None
Step = Callable[[Tensor, State], tuple[Tensor, tuple[Tensor, ...]]]


def _are_all_known_true(flags: Tensor) -> bool:
    """Allow an early stop on a CPU alone. Asking a GPU at each token would leave it idle."""
    return flags.is_cpu and bool(flags.all())


def _unroll(
    step: Step, start: Tensor, length: int, choose: Callable[[Tensor, int], Tensor]
) -> tuple[Tensor, Tensor]:
    """Run `step` until every sequence has ended, taking tokens from `choose(log_probs, time)`."""
    tokens, state = start, None
    sequences = start.new_zeros(*start.shape, length)
    ended, total = start.bool(), start.float()  # All False, and all 0.
    for time in range(length):
        log_probs, state = step(tokens, state)
        tokens = choose(log_probs.detach(), time).masked_fill(ended, 0)
        total = total + log_probs.gather(2, tokens[..., None])[..., 0].masked_fill(ended, 0)
        sequences[..., time] = tokens
        ended = tokens == 0
        if _are_all_known_true(ended):
            break
    return sequences, total


def greedy_search(step: Step, start: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Generate sequences by always taking the most likely token.

    Args:
        step: The decoder.
        start: The start tokens `(B, N)`, all 0.
        length: The maximum number of tokens.

    Returns:
        The tokens `(B, N, length)`, and each sequence's log-probability `(B, N)`.
    """
    return _unroll(step, start, length, lambda log_probs, _: log_probs.argmax(dim=2))


def sample_tokens(log_probs: Tensor, uniforms: Tensor) -> Tensor:
    """Sample tokens `(B, N)` from `log_probs` `(B, N, V)` by inverting the distribution function.

    `uniforms` `(B, N)` lie in [0, 1). The result is the first token whose cumulative probability
    reaches `1 - uniform`. That is positive, so a token of probability 0 is never drawn.
    """
    cumulative = log_probs.exp().cumsum(dim=2)
    return (cumulative < (1 - uniforms[..., None]) * cumulative[..., -1:]).sum(dim=2)


def sample(step: Step, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Generate sequences by sampling each token.

    Args:
        step: The decoder.
        uniforms: A random number in [0, 1) for each token `(B, N, T)`. The caller draws them, so
            that a sequence does not depend on the rest of its batch.

    Returns:
        The tokens `(B, N, T)`, and each sequence's differentiable log-probability `(B, N)`.
    """
    start = torch.zeros_like(uniforms[..., 0], dtype=torch.long)
    length = uniforms.shape[2]
    return _unroll(step, start, length, lambda logp, time: sample_tokens(logp, uniforms[..., time]))


def _block_repeated_trigrams(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Rule out each token that would repeat a trigram of `tokens` `(B, N, T)`."""
    if tokens.shape[2] < 3:
        return log_probs
    same = (tokens[..., :-2] == tokens[..., -2:-1]) & (tokens[..., 1:-1] == tokens[..., -1:])
    return log_probs.scatter_add(2, tokens[..., 2:], torch.where(same, -torch.inf, 0).to(log_probs))


def beam_search(
    step: Step,
    start: Tensor,
    length: int,
    width: int,
    length_penalty: float = 0.0,
    repeats: bool = True,
) -> tuple[Tensor, Tensor]:
    """Search for the sequences with the highest `log_probability / num_tokens**length_penalty`.

    Finished sequences are kept outside the beam. Inside it, they could be evicted by unfinished
    ones that are more likely so far but never end well.

    Args:
        step: The decoder.
        start: The start tokens `(B, 1)`, all 0.
        length: The maximum number of tokens.
        width: The number of hypotheses in the beam.
        length_penalty: 0 ranks by log-probability, and 1 by its mean over the tokens.
        repeats: Whether a sequence may repeat a trigram.

    Returns:
        The tokens `(B, N, length)` of up to `width` sequences, best first, and their
        log-probabilities `(B, N)` without the length penalty.
    """
    beam, beam_totals, state = start[..., None], start.float(), None
    finished = start.new_zeros(len(start), 0, length)
    finished_totals = finished_scores = beam_totals[:, :0]

    def finish(tokens: Tensor, totals: Tensor, num_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best `width` of these sequences and those that finished earlier."""
        scores = torch.cat([finished_scores, totals / num_tokens**length_penalty], dim=1)
        scores, best = scores.topk(min(width, scores.shape[1]), dim=1)
        tokens = torch.cat([finished, F.pad(tokens, (0, length - tokens.shape[2]))], dim=1)
        totals = torch.cat([finished_totals, totals], dim=1)
        return tokens.take_along_dim(best[..., None], dim=1), totals.gather(1, best), scores

    for time in range(length):
        log_probs, state = step(beam[..., -1], state)
        if not repeats:
            log_probs = _block_repeated_trigrams(log_probs, beam)
        totals = beam_totals[..., None] + log_probs
        # Token 0 finishes a hypothesis. The best extensions by any other token form the next beam.
        finished, finished_totals, finished_scores = finish(beam[..., 1:], totals[..., 0], time + 1)
        extensions, num_words = totals[..., 1:].flatten(1), totals.shape[2] - 1
        beam_totals, best = extensions.topk(min(width, extensions.shape[1]), dim=1)
        parents, tokens = (best // num_words)[..., None], (best % num_words + 1)[..., None]
        beam = torch.cat([beam.take_along_dim(parents, dim=1), tokens], dim=2)
        state = tuple(part.take_along_dim(parents, dim=1) for part in state)
        best_possible = beam_totals[:, 0] / length**length_penalty
        if finished.shape[1] == width and _are_all_known_true(
            best_possible < finished_scores[:, -1]
        ):
            return finished, finished_totals
    return finish(beam[..., 1:], beam_totals, length)[:2]
