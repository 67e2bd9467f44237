"""Captions as words: the COCO scorer's tokenisation, and a captioner's vocabulary."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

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
_PLAIN = str.maketrans('\u2018\u2019\u201c\u201d\u2013\u2014\u2026', '\'\'""   ')
# The official list of dropped marks has these in capitals, so their lower-case forms stay.
_BRACKETS = dict(zip('()[]{}', ('-lrb-', '-rrb-', '-lsb-', '-rsb-', '-lcb-', '-rcb-'), strict=True))
_DANGLING = frozenset(
    ('a', 'an', 'the', 'and', 'of', 'in', 'on', 'at', 'to', 'for', 'with', 'near', 'is', 'are')
)


@lru_cache(1 << 16)
def caption_words(text: str) -> tuple[str, ...]:
    """In lower case and without punctuation, split as Stanford's PTB tokenizer splits captions."""
    tokens = _TOKEN.findall(unicodedata.normalize('NFC', text).lower().translate(_PLAIN))
    return tuple(_BRACKETS.get(token, token) for token in tokens if token.isprintable())


def ends_badly(words: Sequence[str]) -> bool:
    """As in "a man with a", which n-gram scores reward if they ignore the end."""
    return not words or words[-1] in _DANGLING


class Vocabulary:
    """`END`, which also starts a caption, then `UNKNOWN`, then `words`."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(words)
        self._tokens = [END, UNKNOWN, *self.words]
        self._ids = {token: index for index, token in enumerate(self._tokens)}

    @classmethod
    def of(cls, captions: Iterable[str], more_than: int) -> 'Vocabulary':
        counts = Counter(word for caption in captions for word in caption_words(caption))
        return cls(word for word, count in counts.most_common() if count > more_than)

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, words: Sequence[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN_ID) for word in words]

    def decode(self, ids: Sequence[int]) -> list[str]:
        """Up to the first `END`, which is left out."""
        return [self._tokens[index] for index in ids[: [*ids, END_ID].index(END_ID)]]
