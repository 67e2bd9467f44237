"""Rewrites a text so that it stays true of a mirrored image."""

import re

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
    r'|\b(l|r|lt|rt|lft|rgt|rght|rite|rigth|riht|lef|letf|righ|[lr]hs|\d+\s?[ap]m|\d+:\d\d)\b'
    r'|\b(first|second|third|fourth|last|\d(st|nd|rd|th))\b(?!.*(left|right))',
    re.IGNORECASE,
)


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
    return not re.search(r'left|(?<!b)(?<!up)right', _SIDE.sub('', text), re.IGNORECASE)


def mirror(text: str) -> str:
    return _SIDE.sub(_opposite, text)
