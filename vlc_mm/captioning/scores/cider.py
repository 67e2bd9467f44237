"""CIDEr-D for whole batches in NumPy, with the document frequencies of any corpus.

CIDEr-D compares TF-IDF vectors of a caption's 1- to 4-grams with those of its references. Here
each n-gram is hashed to a 64-bit key, so that counting and matching become array operations.
Among COCO's few million n-grams, the probability of any collision is about 1e-6.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from vlc_mm.captioning.vocabulary import References, Words

_MAX_ORDER = 4
_LENGTH_SIGMA = 6.0
_IMAGES_PER_CHUNK = 10_000
_NGRAM_HASH, _IMAGE_HASH = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)


class _TfIdf(NamedTuple):
    """Sparse TF-IDF vectors, with one entry for each distinct n-gram of each sentence.

    Attributes:
        sentence: The index of the entry's sentence.
        key: The hash of its n-gram.
        weight: Its TF-IDF weight.
        norm: The norm of the sentence's vector for n-grams of that order, or 1 if it is 0.
    """

    sentence: np.ndarray
    key: np.ndarray
    weight: np.ndarray
    norm: np.ndarray


def _hash_with_image(images: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return a key for each pair of an image index and an n-gram key."""
    return keys + images.astype(np.uint64) * _IMAGE_HASH


def _get_lengths(lists: Sequence[Sequence]) -> np.ndarray:
    return np.fromiter(map(len, lists), np.int64, len(lists))


def _label_items(lists: Sequence[Sequence]) -> np.ndarray:
    """Return, for each item of the concatenated lists, the index of its list."""
    return np.repeat(np.arange(len(lists)), _get_lengths(lists))


def _find_equal_pairs(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return index arrays `i` and `j` of all the pairs with `left[i] == right[j]`."""
    order = right.argsort()
    first, end = (np.searchsorted(right[order], left, side) for side in ('left', 'right'))
    i = np.repeat(np.arange(len(left)), end - first)
    return i, order[np.arange(len(i)) + (end - np.cumsum(end - first))[i]]


class CiderD:
    """A CIDEr-D scorer on pycocoevalcap's scale, from 0 to 10.

    Args:
        corpus: The tokenized references of each image, from which the document frequencies are
            counted. It is read in chunks, so it can be a generator.
    """

    def __init__(self, corpus: Iterable[Sequence[Words]]) -> None:
        self._word_ids: dict[str, int] = defaultdict(count(1).__next__)
        corpus, num_images = iter(corpus), 0
        parts = [np.zeros(1, np.uint64)]  # No n-gram has the key 0. It keeps the table non-empty.
        while chunk := list(islice(corpus, _IMAGES_PER_CHUNK)):
            sentence, _, keys = self._hash_ngrams(list(chain.from_iterable(chunk)))
            pairs = _hash_with_image(_label_items(chunk)[sentence], keys)
            parts.append(keys[np.unique(pairs, return_index=True)[1]])  # Once per image.
            num_images += len(chunk)
        self._keys, frequencies = np.unique(np.concatenate(parts), return_counts=True)
        self._max_idf = np.log(max(1, num_images))
        self._idf = self._max_idf - np.log(frequencies)

    def _hash_ngrams(self, sentences: Sequence[Words]) -> tuple[np.ndarray, ...]:
        """Return three arrays with every n-gram's sentence index, order (n - 1) and key."""
        ids = np.fromiter(map(self._word_ids.__getitem__, chain(*sentences)), np.uint64)
        sentence = _label_items(sentences)
        keys, parts = np.zeros_like(ids), []
        for order in range(_MAX_ORDER):
            last_words = ids[order:]
            keys = (keys[: len(last_words)] + last_words) * _NGRAM_HASH
            keys ^= keys >> np.uint64(32)
            valid = sentence[order:] == sentence[: len(last_words)]  # Within one sentence.
            parts.append((sentence[order:][valid], np.full(valid.sum(), order), keys[valid]))
        return tuple(np.concatenate(column) for column in zip(*parts, strict=True))

    def _compute_tf_idf(self, sentences: Sequence[Words]) -> _TfIdf:
        sentence, order, keys = self._hash_ngrams(sentences)
        keys, ngram = np.unique(keys, return_inverse=True)
        rows = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        idf = np.where(self._keys[rows] == keys, self._idf[rows], self._max_idf)
        # Pack (sentence, n-gram, order) into one integer, to count the distinct triples.
        entries = (sentence * len(keys) + ngram) * _MAX_ORDER + order
        entries, counts = np.unique(entries, return_counts=True)
        sentence, ngram = np.divmod(entries // _MAX_ORDER, max(1, len(keys)))
        weight = counts * idf[ngram]
        vector = sentence * _MAX_ORDER + entries % _MAX_ORDER
        norm = np.sqrt(np.bincount(vector, weight**2))[vector]
        return _TfIdf(sentence, keys[ngram], weight, np.where(norm > 0, norm, 1))

    def score(
        self, captions: Sequence[Words], references: References, images: Sequence[int] | None = None
    ) -> np.ndarray:
        """Compute the CIDEr-D of each caption.

        Args:
            captions: N tokenized captions.
            references: The tokenized references of each image.
            images: Each caption's index into `references`. By default, caption i has image i.

        Returns:
            The scores `(N,)` in float64.
        """
        image = np.arange(len(captions)) if images is None else np.asarray(images, np.int64)
        sentences = list(chain.from_iterable(references))
        cap, ref = self._compute_tf_idf(captions), self._compute_tf_idf(sentences)
        # One pair (i, j) for each n-gram that a caption shares with one of its references.
        cap_keys = _hash_with_image(image[cap.sentence], cap.key)
        ref_keys = _hash_with_image(_label_items(references)[ref.sentence], ref.key)
        i, j = _find_equal_pairs(cap_keys, ref_keys)
        clipped = np.minimum(cap.weight[i], ref.weight[j]) * ref.weight[j]
        gap = _get_lengths(captions)[cap.sentence[i]] - _get_lengths(sentences)[ref.sentence[j]]
        terms = clipped / (cap.norm[i] * ref.norm[j]) * np.exp(-(gap**2) / (2 * _LENGTH_SIGMA**2))
        totals = np.bincount(cap.sentence[i], terms, len(captions))
        return 10 / _MAX_ORDER * totals / _get_lengths(references)[image]
