"""Swap "left" and "right" in a text, so that it stays true of a horizontally flipped image."""

import re
from difflib import get_close_matches

_SIDE = re.compile(
    r'\b(far|top|bottom|upper|lower|front|back)?(left|right)(most|hand|handed|side|wards?)?\b',
    re.IGNORECASE,
)
# What a swap would leave untrue: "right" as in "right behind", clock positions, compass points,
# abbreviated sides, and ordinals that do not say which side they count from.
_UNSAFE = re.compile(
    r'\bright\s+(above|below|behind|beside|next|under\w*|in\s+(front|the\s+(middle|center))'
    r'|by|here|there|now|up|over)\b'
    r"|o'?\s?clock|clockwise|\b(north|south)?(east|west)(ern)?\b"
    r'|\b(l|r|lt|rt|rite|[lr]hs|at\s+\d+|\d+\s?[ap]m|\d+:\d\d)\b'
    r'|\b(first|second|third|fourth|last|\d(st|nd|rd|th))\b(?!.*(left|right))',
    re.IGNORECASE,
)
_HOUR = r'(0?[1-9]|1[0-2]|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)'
# RefCOCO+ forbade words of place, so its players typed clock positions, in every way.
_CLOCK_POSITION = re.compile(
    rf'(\b|(?<=[a-z])(?=\d)){_HOUR}[\W_]*([0o]{{2}}|15|30|45|thirty|ish|position)\b'
    rf'|\b{_HOUR}[\W_]*([0o]\b|[0o]?\W*[cl]{{2}}o?c?k|[0o][cl]{{2}}|oc\b)'
    rf'|\b(at|near|around|about|towards?)\s+{_HOUR}\W*$'
    r'|\b(near|around|about|towards?|on)\s+([1-9]|1[0-2])\b'
    r'|[a-z](?<!number)\s+([1-9]|1[0-2])\W*$',
    re.IGNORECASE,
)
# "Right" means "directly" before a preposition, unless the word before it makes it a side.
_DIRECTLY = re.compile(
    r'(\w*)\W*\bright\s+(beneath|underneath|atop|on|onto|at|in|into|inside|outside|near|against'
    r'|between|before|after|across|along\w*|around|opposite|past|off|out|down|through|ahead'
    r'|beyond|infront|close|adjacent|smack|where|besides|bellow)\b',
    re.IGNORECASE,
)
_BEFORE_A_SIDE = {'the', 'on', 'to', 'at', 'from', 'in', 'far', 'top', 'bottom', 'upper', 'lower',
                  'front', 'back', 'very', 'your', 'our', 'my', 'his', 'her'}  # fmt: skip
_LOOK_ALIKES = {'bright', 'brighter', 'brightest', 'upright', 'light', 'night', 'leaf'}


def _swap_side(match: re.Match) -> str:
    side = match[2]
    opposite = 'right' if side.lower() == 'left' else 'left'
    if side.isupper():
        opposite = opposite.upper()
    elif side.istitle():
        opposite = opposite.title()
    return f'{match[1] or ""}{opposite}{match[3] or ""}'


def can_mirror(text: str) -> bool:
    """Return whether swapping "left" and "right" is enough to keep `text` true after a flip.

    The test is cautious: any text with letters outside ASCII fails it, since it may not be English.
    """
    if any(char.isalpha() and not char.isascii() for char in text) or _UNSAFE.search(text):
        return False
    means_directly = any(m[1].lower() not in _BEFORE_A_SIDE for m in _DIRECTLY.finditer(text))
    if means_directly or _CLOCK_POSITION.search(text):
        return False
    words = set(re.findall('[a-z]+', _SIDE.sub('', text).lower())) - _LOOK_ALIKES
    # A side that is misspelt, or run into another word, would escape the swap.
    return not any(
        'left' in word or 'right' in word or get_close_matches(word, ('left', 'right'), 1, 0.75)
        for word in words
    )


def swap_left_right(text: str) -> str:
    """Swap "left" and "right" in `text`, keeping their case. Call `can_mirror` first."""
    return _SIDE.sub(_swap_side, text)
