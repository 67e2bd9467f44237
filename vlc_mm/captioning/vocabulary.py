"""Splits captions into words as the COCO scorer does, and maps words to a captioner's token ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

Words = Sequence[str]  # One tokenised caption.
References = Sequence[Sequence[Words]]  # For each image, its tokenised reference captions.
END, UNKNOWN = '<end>', '<unk>'
END_ID, UNKNOWN_ID = 0, 1

_TOKEN = re.compile(
    r"""
    (?:[^\W\d_]\.){2,}(?!\w)                      # u.s.
    | (?:mrs?|ms|dr|st|mt|ave|blvd|jr|etc|vs|inc|co)\.(?!\w)
    | \d+(?:[.,:]\d+)+(?:-\w+)*                    # 1,000 and 10:30
    | '(?:s|m|d|re|ve|ll|n')(?!\w)
    | \w+?(?=n't\b) | n't\b
    | can(?=not\b) | (?:gon|wan)(?=na\b)
    | [odl]'\w{2,}                                # o'clock
    | \w+(?:(?:[-/]|\.(?=[^\W\d]))\w+)*
    | [^\w\s'"`.,:;?!\-]
    """,
    re.VERBOSE,
)
_TO_ASCII = str.maketrans('\u2018\u2019\u201c\u201d\u2013\u2014\u2026', '\'\'""   ')
# The COCO scorer means to drop these, but lists them in capitals, so in effect it keeps them.
_BRACKETS = dict(zip('()[]{}', ('-lrb-', '-rrb-', '-lsb-', '-rsb-', '-lcb-', '-rcb-'), strict=True))
_DANGLING_WORDS = frozenset(
    ('a', 'an', 'the', 'and', 'of', 'in', 'on', 'at', 'to', 'for', 'with', 'near', 'is', 'are')
)


@lru_cache(1 << 16)
def split_caption(text: str) -> tuple[str, ...]:
    """Split a caption into lower-case words without punctuation, like Stanford's PTB tokenizer."""
    tokens = _TOKEN.findall(unicodedata.normalize('NFC', text).lower().translate(_TO_ASCII))
    return tuple(_BRACKETS.get(token, token) for token in tokens if token.isprintable())


def split_with_end(texts: Iterable[str]) -> list[Words]:
    """Split each reference caption into words, and append `END`."""
    return [(*split_caption(text), END) for text in texts]


def ends_badly(words: Words) -> bool:
    """Return whether a caption is empty or stops in mid-phrase, as in "a man with a".

    An n-gram reward encourages such endings unless it counts the end as a word.
    """
    return not words or words[-1] in _DANGLING_WORDS


class Vocabulary:
    """A mapping between words and token ids.

    Id 0 is `END`, which also starts a caption, and id 1 is `UNKNOWN`.

    Args:
        words: The words with ids from 2 on.
    """

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(words)
        self._tokens = [END, UNKNOWN, *self.words]
        self._ids = {token: index for index, token in enumerate(self._tokens)}

    @classmethod
    def from_captions(cls, captions: Iterable[str], rare_count: int) -> 'Vocabulary':
        """Collect the words that occur more than `rare_count` times, most frequent first."""
        counts = Counter(word for caption in captions for word in split_caption(caption))
        return cls(word for word, count in counts.most_common() if count > rare_count)

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, words: Words) -> list[int]:
        """Return the id of each word, or `UNKNOWN_ID` for one outside the vocabulary."""
        return [self._ids.get(word, UNKNOWN_ID) for word in words]

    def decode(self, ids: Sequence[int]) -> list[str]:
        """Return the words before the first `END`, or all of them if there is none."""
        return [self._tokens[index] for index in takewhile(lambda id_: id_ != END_ID, ids)]
