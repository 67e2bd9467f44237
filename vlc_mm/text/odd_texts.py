"""Finds the texts that are not empty, and that a model still cannot read as they were meant."""

import re
import string
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

_Label = TypeVar('_Label')
_SURROGATE = re.compile('[\ud800-\udfff]')
# Unicode calls these letters or symbols, but they are drawn as blanks.
_FILLERS = '\u115f\u1160\u2800\u3164\uffa0'
_CHUNK_SIZE = 1024
_MAX_TOKENS = 64


def replace_surrogates(text: str) -> str:
    """Replace each half of an emoji, which JSON can hold and no tokenizer accepts, with '?'."""
    return text if text.isascii() else _SURROGATE.sub('?', text)


def is_invisible(text: str) -> bool:
    """Return whether a text has only spaces, and control, formatting or combining characters."""
    return all(unicodedata.category(c) in ('Cc', 'Cf', 'Mn') or c.isspace() or c in _FILLERS
               for c in text)  # fmt: skip


def lacks_latin(text: str) -> bool:
    """Return whether a visible text has no Latin letter and no digit."""
    if text.isascii() or is_invisible(text):
        return False
    return not re.search('[A-Za-z0-9]', unicodedata.normalize('NFKD', text))


def find_unknown_texts(
    tokenizer: Any, texts: Iterable[tuple[_Label, str]]
) -> Iterator[tuple[_Label, str]]:
    """Yield the `(label, text)` pairs in which a tokenizer knows no word or part of one."""
    if tokenizer.unknown_id not in tokenizer([' '.join(string.ascii_lowercase)], _MAX_TOKENS).ids:
        # It can spell any English word, which saves tokenizing nearly all of a large corpus.
        texts = ((label, text) for label, text in texts if not text.isascii())
    remaining = iter(texts)
    while chunk := list(islice(remaining, _CHUNK_SIZE)):
        tokens = tokenizer([text for _, text in chunk], _MAX_TOKENS)
        is_unknown = tokens.ids == tokenizer.unknown_id
        for row in is_unknown.any(dim=1).nonzero()[:, 0].tolist():
            known = tokens.ids[row, (tokens.word_ids[row] >= 0) & ~is_unknown[row]].tolist()
            if not any(c.isalnum() for index in known for c in tokenizer.vocabulary[index]):
                yield chunk[row]
