"""Scores one image against a gallery's texts."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import torch
from mmengine.dist import all_gather_object, get_rank, get_world_size
from torch import Tensor

from vlc_mm.models.backbones.staged import ImageTokens, TextTokens
from vlc_mm.ops.ranking import Shortlist

# Stems that are kept from the pass that embeds the images to the pass that scores them.
_KEPT_IMAGE_BYTES = 2**32


class _TextStems:
    """The text stem's output for a whole gallery, kept on the device without its padding."""

    def __init__(self, model: Any, ids: Tensor, mask: Tensor, batches: Sequence[Tensor]) -> None:
        self._model, self._ids, self._lengths, states = model, ids, mask.sum(dim=1), []
        for rows in batches:
            text = model.text_tokens(ids[rows], mask[rows])
            states.append(
                text.states.flatten(0, 1) if text.mask is None else text.states[text.mask]
            )
        order, self._states = torch.cat([*batches]), torch.cat(states)
        ends = self._lengths[order].cumsum(0)[order.argsort()]
        self._starts = ends - self._lengths

    def select(self, rows: Tensor) -> TextTokens:
        lengths = self._lengths[rows, None]
        columns = torch.arange(int(lengths.max()))
        mask, on_device = columns < lengths, self._model.on_device
        states = self._states[on_device(self._starts[rows, None] + columns * mask)]
        ids = on_device(self._ids[rows, : len(columns)])
        return TextTokens(states, None if mask.all() else on_device(mask), ids)


class PairScorer:
    """An image's scores depend on nothing but itself: not on ranks, batches or restarts."""

    def __init__(self, model: Any, texts: Sequence[str], pairs_at_once: int) -> None:
        self.model, self.pairs_at_once = model, pairs_at_once
        self.tokens = model.tokenize(texts)
        # Texts of one length go together, so that little is spent on padding.
        self.by_length = self.tokens.mask.sum(dim=1).argsort(stable=True)
        self.shortlist: Shortlist | None = None
        self._text_stems: _TextStems | None = None
        self._image_stems: dict[int, ImageTokens] = {}

    def _image(self, batch: dict) -> ImageTokens:
        return self.model.image_tokens(self.model.data_preprocessor(batch, False)['images'])

    def _text(self, rows: Tensor) -> TextTokens:
        ids, mask = self.tokens.ids, self.tokens.mask
        if not self.model.backbone.has_deep_stems:
            return self.model.text_tokens(ids[rows], mask[rows])
        if self._text_stems is None:
            batches = self.by_length.split(self.pairs_at_once)
            self._text_stems = _TextStems(self.model, ids, mask, batches)
        return self._text_stems.select(rows)

    def _embed_image(self, index: int, batch: dict) -> Tensor:
        image = self._image(batch)
        has_room = len(self._image_stems) * image.states.nbytes < _KEPT_IMAGE_BYTES
        if self.model.backbone.has_deep_stems and has_room:
            self._image_stems[index] = image
        return self.model.embed_images(image)

    def embed(self, own_images: Iterable[dict], shortlist: int | None) -> None:
        """Rank r gives the images r, r + ranks, and so on, each as a batch of one."""
        order = self.by_length
        parts = [
            self.model.embed_text_tokens(self._text(p)) for p in order.split(self.pairs_at_once)
        ]
        self._texts = torch.cat(parts).cpu()[order.argsort()]
        numbered = zip(count(get_rank(), get_world_size()), own_images, strict=False)
        own = [self._embed_image(index, batch).cpu().numpy() for index, batch in numbered]
        ranks = all_gather_object(own)
        rows = [ranks[i % len(ranks)][i // len(ranks)] for i in range(sum(map(len, ranks)))]
        self._images = torch.cat([*map(torch.from_numpy, rows)])
        if shortlist:
            with torch.autocast('cpu', enabled=False):
                self.shortlist = Shortlist(self._images, self._texts, shortlist)

    def row(self, index: int, batch: dict) -> Tensor:
        """`(T,)` on the host: -inf for a text that is not shortlisted, NaN for a failed score."""
        image, texts, scores = self._image_stems.pop(index, None), self.by_length, []
        image = self._image(batch) if image is None else image
        if self.shortlist is not None:
            with torch.autocast('cpu', enabled=False):
                texts = texts[self.shortlist.of_image(index)[texts]]
        for part in texts.split(self.pairs_at_once):
            repeated = image.select(image.states.new_zeros(len(part), dtype=torch.long))
            cosines = None
            if self.model.add_similarity:
                cosines = (self._texts[part] * self._images[index]).sum(dim=1)
            scores.append(self.model.score_pairs(repeated, self._text(part), cosines))
        found = torch.cat(scores).float().cpu()
        row = torch.full((len(self.by_length),), -torch.inf)
        return row.index_copy(0, texts, found.where(found.isfinite(), torch.nan))
