"""Splits a text of any script into words, without a tokenizer."""

import unicodedata


def split_words(text: str, joiners: str = '') -> list[str]:
    """Return the runs of letters and digits in `text`. `joiners` may occur inside a word.

    Unlike a regular expression's word characters, these include combining marks, such as the vowels
    of Hindi and Thai.
    """
    kept = (c if c in joiners or unicodedata.category(c)[0] in 'LMN' else ' ' for c in text)
    return [word for run in ''.join(kept).split() if (word := run.strip(joiners))]
