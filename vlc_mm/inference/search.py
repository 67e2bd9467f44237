"""Rank images by how well they match a text, for `Predictor.search`.

VLC reads an image and a text together, so the model has to run on every candidate. An index caches
the results that do not depend on the text. Depending on the model, it stores these arrays for each
image:

- 'vectors': the image's embedding, if the model has a contrastive head. The embeddings select the
  candidates that the full model scores.
- 'stems': the image stem's hidden states, if the model uses late fusion and a fixed image size.
- 'pixels': the resized image, if neither of the above applies.
"""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlc_mm.engine.digests import compute_digest
from vlc_mm.errors import InputError
from vlc_mm.files import get_cache_folder, get_file_signature
from vlc_mm.inference.batching import ImageLoader, InferenceBatcher
from vlc_mm.inference.queries import PreprocessedQuery, Query, to_request
from vlc_mm.inference.results import Match
from vlc_mm.inference.search_index import SearchIndex, open_database
from vlc_mm.inference.truncation import truncate_texts
from vlc_mm.models import ImageTokens

SHORTLIST = 64
_LARGE_INDEX_BYTES = 2e9


class ImageSearch:
    """One search for a text among images. Build and `run` it without gradients, under autocast.

    Args:
        batcher: Holds the model, which must be one for matching or retrieval.
        images: A folder, a manifest or a list of images.
        text: What to look for.
        root: The folder that a manifest's paths are relative to.
    """

    def __init__(self, batcher: InferenceBatcher, images: Any, text: str, root: str | None) -> None:
        if not isinstance(text, str):
            raise InputError(f'The text is {text!r}. Give one string for each search.')
        self.batcher = batcher
        self.inference_model = batcher.inference_model
        self.model = batcher.inference_model.model
        cut_to = truncate_texts(self.model, [Query((), text)]).get(text)
        self.text_fields: dict = dict(text=text, cut_to=cut_to)
        tokens = self.model.tokenize(cut_to or text)
        self.text_stem = self.model.run_text_stem(tokens.ids, tokens.mask)
        inputs = to_request(images, None, False, root)
        # A manifest of captions names each image several times.
        unique = {q.images[0] if isinstance(q.images[0], str) else id(q): q for q in inputs.queries}
        self.queries = list(unique.values())
        # Only a single folder or manifest can have an index.
        can_index = isinstance(images, str | os.PathLike) and not inputs.keeps_positions
        self.source = os.path.abspath(os.path.expanduser(images)) if can_index else ''
        # Set once the index holds the images' stems or pixels. Until then, files are decoded.
        self.load: ImageLoader | None = None

    def run(self, top: int, index: str | os.PathLike | bool, shortlist: int) -> list[Match]:
        """Return the `top` matches, best first. `Predictor.search` describes the arguments."""
        if top < 1 or shortlist < 0:
            remedy = 'Give 1 or more, and 0 or more.'
            raise InputError(f'top is {top} and shortlist {shortlist}. {remedy}')
        if self.source and index is not False:
            default_file = get_cache_folder() / 'search' / f'{compute_digest(self.source)}.sqlite'
            file = default_file if index is True else Path(index).expanduser()
            scored = self._score_with_index(file, shortlist and max(top, shortlist))
        elif isinstance(index, bool):
            scored = self._score(self.queries)
        else:
            raise InputError('An index serves one folder or manifest. Give that, or no index.')
        best = sorted(scored, key=lambda pair: -pair[0])[:top]
        return [
            Match(image=q.images[0], id=q.id, score=score, rank=rank, **self.text_fields)
            for rank, (score, q) in enumerate(best, 1)
        ]

    def _get_image_tokens(self, batch: Sequence[PreprocessedQuery]) -> ImageTokens:
        """Run the image stem on pixels `(3, H, W)`, or wrap its stored hidden states `(L, C)`."""
        if batch[0].pixels[0].ndim == 3:
            return self.inference_model.run_image_stem(batch)
        states = self.model.on_device(torch.stack([item.pixels[0] for item in batch]))
        grid = self.model.backbone.grid_of(self.inference_model.fixed_size)
        return ImageTokens(states.float(), None, grid)

    def _encode(self, batch: Sequence[PreprocessedQuery], kind: str) -> list[np.ndarray]:
        """Compute each image's array of one `kind`: 'pixels', 'stems' or 'vectors'."""
        if kind == 'pixels':
            return [item.pixels[0].numpy() for item in batch]
        image = self._get_image_tokens(batch)
        arrays = image.states.half() if kind == 'stems' else self.model.embed_images(image).float()
        self.inference_model.require_finite(arrays)
        return list(arrays.cpu().numpy())

    def _update(self, index: SearchIndex, kind: str, images: dict[str, Query]) -> dict[str, Query]:
        """Add the new and changed `images` to the index, and return all but the unreadable."""
        paths = {name: str(query.images[0]) for name, query in images.items()}
        signatures = {n: tuple(get_file_signature(path) or (-1, -1)) for n, path in paths.items()}
        indexed = index.sync(signatures)
        missing = [name for name in images if name not in indexed]
        queries = [images[name] for name in missing]
        batches = self.batcher.batches(queries, 'Index', self.load, allow_empty=bool(indexed))
        for number, batch in enumerate(batches):
            arrays = self._encode(batch, kind)
            if number == 0 and (size := arrays[0].nbytes * len(missing)) > _LARGE_INDEX_BYTES:
                remedy = 'To keep none, give --no-index, or index=False.'
                warnings.warn(f'The index will grow by {size / 1e9:.0f} GB. {remedy}', stacklevel=1)
            names = [missing[item.index] for item in batch]
            index.add((n, signatures[n], array) for n, array in zip(names, arrays, strict=True))
            indexed.update(names)
        return {name: query for name, query in images.items() if name in indexed}

    def _compute_encoding(self, with_weights: bool) -> str:
        """Digest what the stored arrays depend on. Any change here discards users' indexes."""
        transforms = [sorted(transform.items()) for transform in self.inference_model.transforms]
        if not with_weights:
            return compute_digest(transforms)
        preprocessor = self.model.data_preprocessor
        settings = [transforms, (preprocessor.mean.tolist(), preprocessor.std.tolist())]
        if self.model.backbone.has_deep_stems:  # The stem's output depends on the fusion depth.
            settings.append(self.model.encoder_settings())
        return compute_digest(*settings, model=self.model)

    def _score(self, queries: Sequence[Query], cosines: Tensor | None = None) -> list[tuple]:
        """Return (score, query) for each readable image.

        `cosines`, of shape `(len(queries),)`, save a contrastive head from computing them again.
        """
        scored: list[tuple] = []
        for batch in self.batcher.batches(queries, 'Search', self.load):
            image = self._get_image_tokens(batch)
            text = self.text_stem.select(image.states.new_zeros(len(batch), dtype=torch.long))
            batch_cosines = None if cosines is None else cosines[[item.index for item in batch]]
            scores = self.model.score_pairs(image, text, batch_cosines)
            self.inference_model.require_finite(scores)
            scored += zip(scores.tolist(), (item.query for item in batch), strict=True)
        return scored

    def _score_with_index(self, file: Path, shortlist: int) -> list[tuple]:
        """Bring the index up to date, and `_score` every image or the `shortlist` nearest."""
        has_vectors = self.model.contrastive_head is not None
        has_stems = self.model.backbone.has_deep_stems and bool(self.inference_model.fixed_size)
        encoding = self._compute_encoding(with_weights=has_vectors or has_stems)
        folder = self.source if os.path.isdir(self.source) else os.path.dirname(self.source)
        images = {os.path.relpath(str(query.images[0]), folder): query for query in self.queries}
        with open_database(file) as database:
            if has_stems or not has_vectors:
                kind, key = ('stems', f'{encoding} stems') if has_stems else ('pixels', encoding)
                inputs = SearchIndex(database, self.source, key)
                images = self._update(inputs, kind, images)
                self.load = lambda p: (torch.tensor(inputs.read(os.path.relpath(p, folder))), ())
            if not has_vectors:
                return self._score(list(images.values()))
            index = SearchIndex(database, self.source, encoding)
            images = self._update(index, 'vectors', images)
            vectors = torch.from_numpy(np.stack([index.read(name) for name in images]))
            text_vector = self.model.embed_text_tokens(self.text_stem)[0].float().cpu()
            with torch.autocast('cpu', enabled=False):
                cosines = vectors @ text_vector
            rows = cosines.argsort(descending=True, stable=True)[: shortlist or None].sort().values
            candidates = list(images.values())
            return self._score([candidates[row] for row in rows], cosines[rows])
