"""Scoring one image at a time against all the texts of a gallery, for `RetrievalLoop`."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from mmengine.dist import all_gather_object
from torch import Tensor

from vlc_mm.heartbeat import beat, keep_in_touch
from vlc_mm.models.backbones.staged import ImageTokens, TextTokens
from vlc_mm.ops.ranking import Shortlist
from vlc_mm.ops.transfer import to_host

# The most image stem output that `embed` keeps on the device for `row` to reuse.
_MAX_IMAGE_BYTES = 2**32


def all_gather_rows(local_rows: dict[int, Tensor]) -> Tensor:
    """Collect the CPU tensors of all ranks, keyed by image index, and stack them in that order."""
    rows = ChainMap(*all_gather_object(local_rows))
    return torch.stack([rows[index] for index in sorted(rows)])


class PairScorer:
    """Computes the matrix of scores between a gallery's images and its T texts, row by row.

    A row depends only on its image, and not on ranks, batches or restarts.

    Args:
        model: A `VLCMatching` or a `VLCRetrieval`, in eval mode.
        texts: All the texts of the gallery.
        pairs_at_once: The number of pairs in one forward pass.

    Attributes:
        tokens: The tokenized texts.
    """

    def __init__(self, model: Any, texts: Sequence[str], pairs_at_once: int) -> None:
        self.model = model
        self.pairs_at_once = pairs_at_once
        self.tokens = model.tokenize(texts)
        # Texts are batched in order of length, so that little is spent on padding.
        self._order = self.tokens.mask.sum(dim=1).argsort(stable=True)
        self._shortlist: Shortlist | None = None
        self._image_stems: dict[int, ImageTokens] = {}

    def embed(self, batches: Iterable[tuple[int, dict]], shortlist: int | None) -> None:
        """Compute the contrastive embeddings that a shortlist and `add_similarity` need.

        Every rank must call this, before `row`.

        Args:
            batches: This rank's images, each as its index and a batch of one.
            shortlist: If set, `row` scores only the pairs in which either side is among this many
                nearest of the other.
        """
        with keep_in_touch():
            texts = [self.model.embed_text_tokens(self._run_text_stem(r)) for r in self._split()]
            self._text_embeds = torch.cat(texts).cpu()[self._order.argsort()]
            images = self._embed_images(batches)
        self._image_embeds = all_gather_rows(images)
        if shortlist:
            with torch.autocast('cpu', enabled=False):
                self._shortlist = Shortlist(self._image_embeds, self._text_embeds, shortlist)

    def _embed_images(self, batches: Iterable[tuple[int, dict]]) -> dict[int, Tensor]:
        images = {}
        for index, batch in batches:
            beat()
            image = self._run_image_stem(batch)
            images[index] = self.model.embed_images(image)[0]
            has_room = len(self._image_stems) * image.states.nbytes < _MAX_IMAGE_BYTES
            if self.model.backbone.has_deep_stems and has_room:
                self._image_stems[index] = image
        return dict(zip(images, to_host(list(images.values())), strict=True))

    def _split(self, texts: Tensor | None = None) -> Iterator[Tensor]:
        """Yield the indices `texts`, by default all, for one forward pass at a time."""
        for rows in (self._order if texts is None else texts).split(self.pairs_at_once):
            beat()  # A row of a large gallery can take longer than a job has after its warning.
            yield rows

    def row(self, index: int, batch: dict) -> Tensor:
        """Score one image against every text.

        Args:
            index: The image's index in the gallery.
            batch: The image as a batch of one, from the data loader.

        Returns:
            Scores `(T,)` on the CPU. A text that is not on the shortlist has -inf, and one whose
            score is not finite has NaN.
        """
        image = self._image_stems.pop(index, None) or self._run_image_stem(batch)
        texts = self._order
        if self._shortlist is not None:
            with torch.autocast('cpu', enabled=False):
                texts = texts[self._shortlist.select_texts(index)[texts]]
        parts = []
        for rows in self._split(texts):
            repeated = image.select(image.states.new_zeros(len(rows), dtype=torch.long))
            cosines = None
            if self.model.add_similarity:
                cosines = (self._text_embeds[rows] * self._image_embeds[index]).sum(dim=1)
            parts.append(self.model.score_pairs(repeated, self._run_text_stem(rows), cosines))
        scores = torch.cat(parts).float().cpu()
        row = torch.full((len(self._order),), -torch.inf)
        return row.index_copy(0, texts, scores.where(scores.isfinite(), torch.nan))

    def _run_image_stem(self, batch: dict) -> ImageTokens:
        return self.model.run_image_stem(self.model.data_preprocessor(batch, False)['images'])

    def _run_text_stem(self, rows: Tensor) -> TextTokens:
        """Return the text stem's output for the texts at `rows`. A deep stem runs only once."""
        ids, mask = self.tokens.ids[rows], self.tokens.mask[rows]
        if not self.model.backbone.has_deep_stems:
            return self.model.run_text_stem(ids, mask)
        ids, mask = self.model.text_inputs(ids, mask)
        states, positions = self._packed_text_states
        return TextTokens(states[self.model.on_device(positions[rows, : ids.shape[1]])], mask, ids)

    @cached_property
    def _packed_text_states(self) -> tuple[Tensor, Tensor]:
        """The text stem's output for the whole gallery, kept on the device without its padding.

        It is the hidden states `(N, D)` of all N tokens, and an index into them for each entry of
        `tokens.ids`. Padding repeats the index of its text's last token.
        """
        ids, mask = self.tokens.ids, self.tokens.mask
        parts = []
        for rows in self._split():
            states = self.model.run_text_stem(ids[rows], mask[rows]).states
            is_token = mask[rows, : states.shape[1]].flatten()  # A device mask would wait to count.
            parts.append(states.flatten(0, 1)[self.model.on_device(is_token.nonzero()[:, 0])])
        positions = mask[self._order].flatten().cumsum(0).view_as(mask) - 1
        return torch.cat(parts), positions[self._order.argsort()]
