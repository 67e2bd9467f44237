"""Scores one image against a gallery's texts."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from mmengine.dist import all_gather_object
from torch import Tensor

from vlc_mm.ops.ranking import Shortlist


class PairScorer:
    """An image's scores depend on nothing but itself: not on ranks, batches or restarts."""

    def __init__(self, model: Any, texts: Sequence[str], pairs_at_once: int) -> None:
        self.model, self.pairs_at_once = model, pairs_at_once
        self.tokens = model.tokenize(texts)
        # Texts of one length go together, so that little is spent on padding.
        self.by_length = self.tokens.mask.sum(dim=1).argsort(stable=True)
        self.adds_similarity = getattr(model, 'add_similarity', False)
        self.shortlist: Shortlist | None = None

    def _image(self, batch: dict) -> Tensor:
        return self.model.data_preprocessor(batch, False)['images']

    def embed(self, own_images: Iterable[dict], shortlist: int | None) -> None:
        """Rank r gives the images r, r + ranks, and so on, each as a batch of one."""
        ids, mask, order = self.tokens.ids, self.tokens.mask, self.by_length
        parts = [self.model.embed_texts(ids[p], mask[p]) for p in order.split(self.pairs_at_once)]
        self._texts = torch.cat(parts).cpu()[order.argsort()]
        own = [self.model.embed_images(self._image(batch)).cpu().numpy() for batch in own_images]
        ranks = all_gather_object(own)
        rows = [ranks[i % len(ranks)][i // len(ranks)] for i in range(sum(map(len, ranks)))]
        self._images = torch.cat([*map(torch.from_numpy, rows)])
        if shortlist:
            with torch.autocast('cpu', enabled=False):
                self.shortlist = Shortlist(self._images, self._texts, shortlist)

    def row(self, index: int, batch: dict) -> Tensor:
        """`(T,)` on the host: -inf for a text that is not shortlisted, NaN for a failed score."""
        image, texts, scores = self._image(batch), self.by_length, []
        if self.shortlist is not None:
            with torch.autocast('cpu', enabled=False):
                texts = texts[self.shortlist.of_image(index)[texts]]
        for part in texts.split(self.pairs_at_once):
            inputs = self.tokens.ids[part], self.tokens.mask[part]
            owner = image.new_zeros(len(part), dtype=torch.long)
            scores.append(
                self.model.score(self.model.match_logits(image, *inputs, image_index=owner))
            )
        found = torch.cat(scores).float().cpu()
        if self.adds_similarity:
            cosines = (self._texts[texts] * self._images[index]).sum(dim=1)
            found = found + self.model.contrastive_head.scale.cpu() * cosines
        row = torch.full((len(self.by_length),), -torch.inf)
        return row.index_copy(0, texts, found.where(found.isfinite(), torch.nan))
