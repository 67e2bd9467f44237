"""CIDEr-D on whole batches, with the document frequencies of any corpus."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

Words = Sequence[str]
_ORDERS, _SIGMA, _IMAGES_AT_ONCE = 4, 6.0, 10_000
# An n-gram is known by a 64-bit hash. Among COCO's few million, the odds of any clash are 1e-6.
_MIX, _MIX_OWNER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)


class _Terms(NamedTuple):
    """One entry for each distinct n-gram of each sentence."""

    sentence: np.ndarray
    key: np.ndarray
    weight: np.ndarray
    norm: np.ndarray


def _joined(owners: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return keys + owners.astype(np.uint64) * _MIX_OWNER


def _sizes(lists: Sequence[Sequence]) -> np.ndarray:
    return np.fromiter(map(len, lists), np.int64, len(lists))


class CiderD:
    """`corpus` gives each image's references, as words. Scores are on pycocoevalcap's scale."""

    def __init__(self, corpus: Iterable[Sequence[Words]]) -> None:
        self._ids: dict[str, int] = defaultdict(count(1).__next__)
        images, remaining, parts = 0, iter(corpus), []
        while chunk := list(islice(remaining, _IMAGES_AT_ONCE)):
            sentence, _, keys = self._ngrams([*chain.from_iterable(chunk)])
            image = np.repeat(np.arange(len(chunk)), _sizes(chunk))[sentence]
            parts.append(keys[np.unique(_joined(image, keys), return_index=True)[1]])
            images += len(chunk)
        # No n-gram has the key 0, which keeps the table from being empty.
        keys = np.concatenate([np.zeros(1, np.uint64), *parts])
        self._keys, frequencies = np.unique(keys, return_counts=True)
        self._rarest = np.log(max(1, images))
        self._weights = self._rarest - np.log(frequencies)

    def _ngrams(self, sentences: Sequence[Words]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sentence, the order from 0, and the key of every n-gram."""
        words = map(self._ids.__getitem__, chain.from_iterable(sentences))
        ids = np.fromiter(words, np.uint64)
        sentence = np.repeat(np.arange(len(sentences)), _sizes(sentences))
        keys, parts = np.zeros_like(ids), []
        for order in range(_ORDERS):
            last = ids[order:]
            keys = (keys[: len(last)] + last) * _MIX
            keys ^= keys >> np.uint64(32)
            whole = sentence[order:] == sentence[: len(last)]
            parts.append((sentence[order:][whole], np.full(whole.sum(), order), keys[whole]))
        sentence, orders, keys = map(np.concatenate, zip(*parts, strict=True))
        return sentence, orders, keys

    def _terms(self, sentences: Sequence[Words]) -> _Terms:
        sentence, order, keys = self._ngrams(sentences)
        distinct, inverse = np.unique(keys, return_inverse=True)
        places = np.searchsorted(self._keys, distinct).clip(max=len(self._keys) - 1)
        rarity = np.where(self._keys[places] == distinct, self._weights[places], self._rarest)
        entries = (sentence * len(distinct) + inverse) * _ORDERS + order
        entries, counts = np.unique(entries, return_counts=True)
        sentence, ngram = np.divmod(entries // _ORDERS, max(1, len(distinct)))
        weight, vector = counts * rarity[ngram], sentence * _ORDERS + entries % _ORDERS
        norm = np.sqrt(np.bincount(vector, weight**2))[vector]
        return _Terms(sentence, distinct[ngram], weight, np.where(norm > 0, norm, 1))

    def score(
        self,
        captions: Sequence[Words],
        references: Sequence[Sequence[Words]],
        images: Sequence[int] | None = None,
    ) -> np.ndarray:
        """Caption i is scored against `references[images[i]]`, by default `references[i]`."""
        owners = np.arange(len(captions)) if images is None else np.asarray(images, np.int64)
        flat, sizes = [*chain.from_iterable(references)], _sizes(references)
        ours, theirs = self._terms(captions), self._terms(flat)
        held = _joined(np.repeat(np.arange(len(sizes)), sizes)[theirs.sentence], theirs.key)
        order, sought = held.argsort(), _joined(owners[ours.sentence], ours.key)
        first, end = (np.searchsorted(held[order], sought, side) for side in ('left', 'right'))
        # One entry for each n-gram that a caption shares with one of its references.
        a = np.repeat(np.arange(len(sought)), end - first)
        b = order[np.arange(len(a)) + (end - np.cumsum(end - first))[a]]
        clipped = np.minimum(ours.weight[a], theirs.weight[b]) * theirs.weight[b]
        gap = _sizes(captions)[ours.sentence[a]] - _sizes(flat)[theirs.sentence[b]]
        terms = clipped / (ours.norm[a] * theirs.norm[b]) * np.exp(-(gap**2) / (2 * _SIGMA**2))
        return 10 / _ORDERS * np.bincount(ours.sentence[a], terms, len(captions)) / sizes[owners]
