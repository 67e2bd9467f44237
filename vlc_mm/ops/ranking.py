"""Top-K rankings for retrieval evaluation, which never holds the whole image-text score matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK_TEXTS = 4096


def _stable_topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the top `k` values and indices of the last axis. Of equal scores, the earlier wins."""
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :k].clone(), indices[..., :k].clone()


@dataclass
class Rankings:
    """The best matches so far among N images and T texts, in both directions and best first.

    An entry whose score is -inf is empty. An interrupted evaluation stores these fields by name.

    Attributes:
        texts: The indices `(N, K)` of each image's best texts.
        text_scores: Their scores `(N, K)`.
        images: The indices `(T, K)` of each text's best images.
        image_scores: Their scores `(T, K)`.
        done: The number of images that have been added.
    """

    texts: Tensor
    text_scores: Tensor
    images: Tensor
    image_scores: Tensor
    done: int = 0

    @classmethod
    def empty(cls, images: int, texts: int, depth: int) -> 'Rankings':
        """Create empty rankings for this many `images` and `texts`, with K at most `depth`."""

        def allocate(queries: int, candidates: int) -> tuple[Tensor, Tensor]:
            shape = queries, min(depth, candidates)
            return torch.full(shape, -1), torch.full(shape, -torch.inf)

        return cls(*allocate(images, texts), *allocate(texts, images))

    def add_images(self, rows: Tensor) -> 'Rankings':
        """Return new rankings that include the next B images.

        Args:
            rows: Their scores `(B, T)` against all texts, with -inf where a pair was not scored.
        """
        new_images = torch.arange(self.done, self.done + len(rows))
        text_scores, texts = _stable_topk(rows, self.texts.shape[1])
        candidates = torch.cat([self.images, new_images.expand(len(self.images), -1)], dim=1)
        candidate_scores = torch.cat([self.image_scores, rows.T], dim=1)
        image_scores, best = _stable_topk(candidate_scores, self.images.shape[1])
        return Rankings(
            texts=self.texts.index_copy(0, new_images, texts),
            text_scores=self.text_scores.index_copy(0, new_images, text_scores),
            images=candidates.gather(1, best),
            image_scores=image_scores,
            done=self.done + len(rows),
        )


class Shortlist:
    """The pairs worth scoring: those in which either side is among the other's nearest.

    Args:
        images: The images' unit-length embeddings `(N, D)`.
        texts: The texts' unit-length embeddings `(T, D)`.
        size: How many neighbours each image and each text keeps.
    """

    def __init__(self, images: Tensor, texts: Tensor, size: int) -> None:
        self.images, self.texts, self.size = images, texts, size
        nearest = [_stable_topk(chunk @ images.T, size)[1] for chunk in texts.split(_CHUNK_TEXTS)]
        self._nearest_images = torch.cat(nearest)

    def select_texts(self, index: int) -> Tensor:
        """Return booleans `(T,)` that mark the texts shortlisted with image `index`."""
        _, nearest_texts = _stable_topk(self.texts @ self.images[index], self.size)
        return (self._nearest_images == index).any(dim=1).index_fill(0, nearest_texts, True)
