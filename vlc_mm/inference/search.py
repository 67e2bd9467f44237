"""Finds the photos that fit a text.

VLC reads a photo and a text together, so no stored vector gives their score. The index holds what
does not depend on the text: a contrastive head's vectors, which shortlist, and the image stem's
output where the encoder fuses late. A model with neither has its sized pixels kept.
"""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlc_mm.engine.digests import digest_of
from vlc_mm.errors import InputError
from vlc_mm.files import cache_folder, signature
from vlc_mm.inference.batching import InferenceBatcher, PreprocessedQuery, Sized, require_finite
from vlc_mm.inference.queries import ImageInputs, Query, request
from vlc_mm.inference.results import Match
from vlc_mm.inference.search_index import SearchIndex, opened_index
from vlc_mm.inference.truncation import truncate_texts
from vlc_mm.models import ImageTokens, TextTokens

SHORTLIST = 64
_LARGE_INDEX = 2e9
Read = Callable[[Any], Sized]
Scored = list[tuple[float, Query]]


def _image_stem(batcher: InferenceBatcher, batch: Sequence[PreprocessedQuery]) -> ImageTokens:
    """Of sized pixels `(3, H, W)`; or `(L, C)` from the index, which is the stem's output."""
    model = batcher.inference_model.model
    if batch[0].pixels[0].ndim == 2:
        states = model.on_device(torch.stack([item.pixels[0] for item in batch])).float()
        return ImageTokens(states, None, model.backbone.grid_of(batcher.inference_model.fixed_size))
    inputs = model.data_preprocessor(batcher.inputs(batch), False)
    patch_mask = model.patch_mask(inputs['images'], inputs['data_samples'])
    return model.image_tokens(inputs['images'], patch_mask=patch_mask)


def _scores(
    batcher: InferenceBatcher,
    photos: Sequence[Query],
    text: TextTokens,
    read: Read | None = None,
    cosines: Tensor | None = None,
) -> Scored:
    model, scored = batcher.inference_model.model, list[tuple[float, Query]]()
    for batch in batcher.batches(photos, 'Search', read):
        image = _image_stem(batcher, batch)
        repeated = text.select(text.states.new_zeros(len(batch), dtype=torch.long))
        batch_cosines = None if cosines is None else cosines[[item.place for item in batch]]
        scores = model.score_pairs(image, repeated, batch_cosines)
        require_finite(scores, batcher.inference_model)
        scored += zip(scores.tolist(), (item.query for item in batch), strict=True)
    return scored


def _pixels(batcher: InferenceBatcher, batch: Sequence[PreprocessedQuery]) -> list[Tensor]:
    return [item.pixels[0] for item in batch]


def _stems(batcher: InferenceBatcher, batch: Sequence[PreprocessedQuery]) -> list[Tensor]:
    states = _image_stem(batcher, batch).states.half().cpu()
    require_finite(states, batcher.inference_model)
    return [*states]


def _vectors(batcher: InferenceBatcher, batch: Sequence[PreprocessedQuery]) -> list[Tensor]:
    vectors = batcher.inference_model.model.embed_images(_image_stem(batcher, batch)).float().cpu()
    require_finite(vectors, batcher.inference_model)
    return [*vectors]


def _warn_of_size(array: Tensor, count: int) -> None:
    if (size := array.nbytes * count) > _LARGE_INDEX:
        warnings.warn(
            f'The index will grow by {size / 1e9:.0f} GB. To keep none, give --no-index, or '
            'index=False.',
            stacklevel=1,
        )


def _updated(
    batcher: InferenceBatcher,
    index: SearchIndex,
    photos: dict[str, Query],
    encode: Callable[[InferenceBatcher, Sequence[PreprocessedQuery]], list[Tensor]],
    read: Read | None = None,
) -> dict[str, Query]:
    """Encode the photos that are new or changed, and return all that the index then holds."""
    signatures = {n: tuple(signature(str(q.images[0])) or (-1, -1)) for n, q in photos.items()}
    held = index.current(signatures)
    new = [name for name in photos if name not in held]
    batches = batcher.batches([photos[name] for name in new], 'Index', read, needs_one=not held)
    for number, batch in enumerate(batches):
        arrays, names = encode(batcher, batch), [new[item.place] for item in batch]
        _warn_of_size(arrays[0], 0 if number else len(new))
        index.add((n, signatures[n], a.numpy()) for n, a in zip(names, arrays, strict=True))
        held.update(names)
    return {name: query for name, query in photos.items() if name in held}


def _through_index(
    batcher: InferenceBatcher,
    source: str,
    file: Path,
    queries: Sequence[Query],
    text: TextTokens,
    shortlist: int,
) -> Scored:
    model, steps = (
        batcher.inference_model.model,
        [sorted(step.items()) for step in batcher.inference_model.transforms],
    )
    embedded = model.contrastive_head is not None
    keeps_stems = model.backbone.has_deep_stems and batcher.inference_model.fixed_size is not None
    pixels = model.data_preprocessor.mean.tolist(), model.data_preprocessor.std.tolist()
    # The same weights compute something else where they fuse at another depth.
    settings = [steps, pixels, *[model.encoder_settings()] * model.backbone.has_deep_stems]
    encoding = digest_of(*settings, model=model) if embedded or keeps_stems else digest_of(steps)
    folder = source if os.path.isdir(source) else os.path.dirname(source)
    names = {query.images[0]: os.path.relpath(str(query.images[0]), folder) for query in queries}
    photos, read = {names[query.images[0]]: query for query in queries}, None
    with opened_index(file, source, encoding) as index:
        if keeps_stems or not embedded:
            inputs = index.with_encoding(f'{encoding} stems') if keeps_stems else index
            photos = _updated(batcher, inputs, photos, _stems if keeps_stems else _pixels)

            def read(path: Any) -> Sized:
                return torch.tensor(inputs.array(names[path])), ()

        if not embedded:
            return _scores(batcher, [*photos.values()], text, read)
        photos = _updated(batcher, index, photos, _vectors, read)
        vectors = torch.from_numpy(np.stack([*map(index.array, photos)]))
        wanted, held = model.embed_text_tokens(text)[0].float().cpu(), [*photos.values()]
        with torch.autocast('cpu', enabled=False):
            cosines = vectors @ wanted
        nearest = cosines.argsort(descending=True, stable=True)[: shortlist or None].sort().values
        return _scores(batcher, [held[row] for row in nearest], text, read, cosines[nearest])


@torch.no_grad()
def search(
    batcher: InferenceBatcher,
    images: ImageInputs,
    text: str,
    top: int,
    index: str | os.PathLike | bool,
    shortlist: int,
    root: str | None,
) -> list[Match]:
    if top < 1 or shortlist < 0:
        raise InputError(f'top is {top} and shortlist {shortlist}. Give 1 or more, and 0 or more.')
    if not isinstance(text, str):
        raise InputError(f'The text is {text!r}. Give one string a search.')
    model = batcher.inference_model.model
    cut_to = truncate_texts(model, [Query((), text)]).get(text)
    tokens, asked = model.tokenize(cut_to or text), request(images, None, False, root)
    stem = model.text_tokens(tokens.ids, tokens.mask)
    # A manifest of captions names each photo several times.
    keys = (q.images[0] if isinstance(q.images[0], str) else n for n, q in enumerate(asked.queries))
    queries = [*dict(zip(keys, asked.queries, strict=True)).values()]
    if index is False or asked.listed or not isinstance(images, str | os.PathLike):
        if not isinstance(index, bool):
            raise InputError('An index serves one folder or manifest. Give that, or no index.')
        scored = _scores(batcher, queries, stem)
    else:
        source = os.path.abspath(os.path.expanduser(images))
        usual = cache_folder() / 'search' / f'{digest_of(source)}.sqlite'
        file = usual if index is True else Path(index).expanduser()
        shortlist = shortlist and max(top, shortlist)
        scored = _through_index(batcher, source, file, queries, stem, shortlist)
    best = sorted(scored, key=lambda found: -found[0])[:top]
    return [
        Match(image=q.images[0], text=text, cut_to=cut_to, score=score, rank=rank, id=q.id)
        for rank, (score, q) in enumerate(best, 1)
    ]
