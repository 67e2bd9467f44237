"""Hard negatives: the retrieval loss, and mining from a large pool."""

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 25


def hinges(similar: Tensor, own: Tensor, rivals: Tensor, margin: float) -> Tensor:
    """Each caption's hinge `(N, M)` against each image, or 0 where that is no rival.

    Args:
        similar: `(N, M)`, captions by images.
        own: `(N,)`, each caption's image.
        rivals: `(N, M)`, true for the images that count against it.
    """
    return (margin - similar.gather(1, own[:, None]) + similar).clamp(min=0) * rivals


def scaled_ranks(ranks: tuple[int, int], pool: int) -> tuple[int, int]:
    """Shrink `ranks`, which count from 1, until they lie in the nearest tenth of `pool`.

    They still skip the very nearest image, which the caption may well be true of.
    """
    factor = min(1.0, pool / (10 * ranks[1]))
    first = min(pool, max(round(ranks[0] * factor), min(2, ranks[0])))
    return first, min(pool, max(round(ranks[1] * factor), first))


def at_ranks(queries: Tensor, pool: Tensor, ranks: Tensor) -> Tensor:
    """The rows of `pool` `(M, D)` at `ranks` `(N, K)`, from 1, for `queries` `(N, D)`."""
    size, deepest = max(1, _SCORES_AT_ONCE // len(pool)), int(ranks.max())
    found = torch.empty_like(ranks)
    for rows in torch.arange(len(queries), device=ranks.device).split(size):
        found[rows] = (queries[rows] @ pool.T).topk(deepest).indices.gather(1, ranks[rows] - 1)
    return found
