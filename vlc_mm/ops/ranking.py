"""The best few of a score matrix, both ways, without ever holding the matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

_TEXTS_AT_ONCE = 4096


def _best(scores: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Among equal scores the earlier comes first."""
    values, places = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :depth].clone(), places[..., :depth].clone()


@dataclass
class Rankings:
    """Each image's best texts `(N, K)` and each text's best images `(T, K)`, with their scores.

    A place with the score -inf is empty. `done` images have been added.
    """

    texts: Tensor
    text_scores: Tensor
    images: Tensor
    image_scores: Tensor
    done: int = 0

    @classmethod
    def empty(cls, images: int, texts: int, depth: int) -> 'Rankings':
        def places(queries: int, candidates: int) -> tuple[Tensor, Tensor]:
            shape = queries, min(depth, candidates)
            return torch.full(shape, -1), torch.full(shape, -torch.inf)

        return cls(*places(images, texts), *places(texts, images))

    def with_rows(self, rows: Tensor) -> 'Rankings':
        """Add the next images' scores `(B, T)`, which are -inf where a pair was not scored."""
        added = torch.arange(self.done, self.done + len(rows))
        scores, texts = _best(rows, self.texts.shape[1])
        rivals = torch.cat([self.images, added.expand(len(self.images), -1)], dim=1)
        best, places = _best(torch.cat([self.image_scores, rows.T], dim=1), self.images.shape[1])
        return Rankings(
            self.texts.index_copy(0, added, texts),
            self.text_scores.index_copy(0, added, scores),
            rivals.gather(1, places),
            best,
            self.done + len(rows),
        )


class Shortlist:
    """The pairs in which either side is among the other's `size` nearest, by unit vectors."""

    def __init__(self, images: Tensor, texts: Tensor, size: int) -> None:
        self.images, self.texts, self.size = images, texts, size
        parts = texts.split(_TEXTS_AT_ONCE)
        self._nearest_images = torch.cat([_best(part @ images.T, size)[1] for part in parts])

    def of_image(self, index: int) -> Tensor:
        """Booleans `(T,)`."""
        listed = (self._nearest_images == index).any(dim=1)
        return listed.index_fill(0, _best(self.texts @ self.images[index], self.size)[1], True)
