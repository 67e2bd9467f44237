"""Negative images for self-retrieval: the hinge loss, and mining among unlabeled images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlc_mm.ops.transfer import to_device

_MAX_SIMILARITIES = 1 << 25


class ImagePools:
    """Embedded images, split into pools. A caption must retrieve its image from that image's pool.

    Args:
        names: A hashable name for each of M images. Copies of an image share a name, and are
            never negatives for each other.
        embeddings: The images' unit-length embeddings `(M, D)`.
        pool_size: The number of consecutive images in a pool. By default all form one pool.
    """

    def __init__(self, names: Sequence, embeddings: Tensor, pool_size: int | None = None) -> None:
        ids = {name: index for index, name in enumerate(names)}
        self.embeddings = embeddings
        self.image_ids = to_device(torch.tensor([ids[name] for name in names]), embeddings.device)
        rows = torch.arange(len(names), device=embeddings.device)
        self.pool_ids = rows // (pool_size or len(names))

    def compute_hinges(self, queries: Tensor, positives: Tensor, margin: float) -> Tensor:
        """Compute `max(0, margin - s(caption, positive) + s(caption, image))` for every image.

        Args:
            queries: Unit-length caption embeddings `(N, D)`.
            positives: The index `(N,)` of each caption's image.
            margin: By how much the positive's cosine similarity `s` should exceed a negative's.

        Returns:
            The hinges `(N, M)`, which are 0 for images that are not negatives of the caption.
        """
        same_pool = self.pool_ids[positives, None] == self.pool_ids
        negative_mask = same_pool & (self.image_ids[positives, None] != self.image_ids)
        with torch.autocast(queries.device.type, enabled=False):
            similarity = queries @ self.embeddings.T
        positive_similarity = similarity.gather(1, positives[:, None])
        return (margin - positive_similarity + similarity).clamp(min=0) * negative_mask


def scale_rank_range(ranks: tuple[int, int], num_images: int) -> tuple[int, int]:
    """Shrink a range of similarity ranks until it lies in the top tenth of `num_images`.

    Ranks count from 1. A range that skipped the most similar image still skips it, because the
    caption may well be true of that image.
    """
    factor = min(1.0, num_images / (10 * ranks[1]))
    first = min(num_images, max(round(ranks[0] * factor), min(2, ranks[0])))
    return first, min(num_images, max(round(ranks[1] * factor), first))


def pick_at_ranks(queries: Tensor, images: Tensor, ranks: Tensor) -> Tensor:
    """Sort the images by similarity to each query, and pick those at the given ranks.

    Args:
        queries: Caption embeddings `(N, D)`. They are processed in chunks, to bound memory.
        images: Image embeddings `(M, D)`.
        ranks: The ranks `(N, K)` to pick, where 1 is the most similar image.

    Returns:
        Indices `(N, K)` into `images`.
    """
    chunk_size = max(1, _MAX_SIMILARITIES // len(images))
    max_rank = int(ranks.max())
    indices = torch.empty_like(ranks)
    for rows in torch.arange(len(queries), device=ranks.device).split(chunk_size):
        indices[rows] = (queries[rows] @ images.T).topk(max_rank).indices.gather(1, ranks[rows] - 1)
    return indices
