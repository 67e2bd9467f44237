"""Rewrites a text so that it stays true of a mirrored image."""

import re
from difflib import get_close_matches

_SIDE = re.compile(
    r'\b(far|top|bottom|upper|lower|front|back)?(left|right)(most|hand|handed|side|wards?)?\b',
    re.IGNORECASE,
)
# "Right" as in "right behind", and words whose mirror image is not a swap: clock positions,
# compass points, abbreviations, and anything that is read off the picture.
_UNSAFE = re.compile(
    r'\bright\s+(above|below|behind|beside|next|under\w*|in\s+(front|the\s+(middle|center))'
    r'|by|here|there|now|up|over)\b'
    r"|o'?\s?clock|clockwise|\b(north|south)?(east|west)(ern)?\b"
    r'|\b(l|r|lt|rt|rite|[lr]hs|at\s+\d+|\d+\s?[ap]m|\d+:\d\d)\b'
    r'|\b(first|second|third|fourth|last|\d(st|nd|rd|th))\b(?!.*(left|right))',
    re.IGNORECASE,
)
_LOOK_ALIKES = {'bright', 'brighter', 'brightest', 'upright', 'light', 'night', 'leaf'}


def _opposite(match: re.Match) -> str:
    side = match[2]
    other = 'right' if side.lower() == 'left' else 'left'
    other = other.upper() if side.isupper() else other.title() if side.istitle() else other
    return f'{match[1] or ""}{other}{match[3] or ""}'


def can_mirror(text: str) -> bool:
    """Whether swapping "left" and "right" is enough to keep English `text` true."""
    letters = [character for character in text if character.isalpha()]
    if not all(letter.isascii() for letter in letters) or _UNSAFE.search(text):
        return False
    others = set(re.findall('[a-z]+', _SIDE.sub('', text).lower())) - _LOOK_ALIKES
    # A side that is misspelt, or run into another word, would escape the swap.
    return not any(
        'left' in word or 'right' in word or get_close_matches(word, ('left', 'right'), 1, 0.75)
        for word in others
    )


def mirror(text: str) -> str:
    return _SIDE.sub(_opposite, text)
