"""Find English noun chunks with word lists and suffixes, for when spaCy is not installed.

A word that no list or suffix accounts for is taken to be a noun. Use this through
`vlc_mm.text.nouns.load_parser`.
"""

import re
from collections.abc import Iterator
from enum import Enum

Span = tuple[int, int]
_Role = Enum('_Role', 'DETERMINER MODIFIER NOUN PRONOUN OTHER')

_TOKEN = re.compile(r"['\u2019]s\b|\w+(?:-\w+)*|\S", re.IGNORECASE)
_WORDS = {
    _Role.DETERMINER: """
        a an the this that these those his her its their my our your some any no each every
        another both all several many""",
    _Role.PRONOUN: 'i me you he him she it we us they them who whom which what',
    _Role.OTHER: """
        aboard about above across after against along alongside amid among around as at atop away
        before behind below beneath beside besides between beyond by down during except for from
        in inside into like near nearby next of off on onto out outside over past through
        throughout to toward towards under underneath up upon via w with within without
        and or but nor if while where when whose why how because than so then there here also too
        not nt t just only almost together again still
        am is are was were be been being has have had do does did can cannot could will would
        should may might must s
        sit sits sat stand stands stood hold holds held wear wears worn look looks lay lays lie
        lies eat eats ride rides walks plays see sees seen show shows shown get gets go goes make
        makes made take takes taken carries contains flies runs rests waits hangs stares""",
    _Role.MODIFIER: """
        black white red green blue yellow purple pink brown gray grey tan beige blond blonde
        silver golden dark darker darkest lighter lightest bright colorful plaid
        big bigger biggest small smaller smallest large larger largest little tiny huge giant tall
        taller tallest short shorter shortest long longer longest wide narrow thin thick fat skinny
        old older oldest young younger youngest new modern bald curly blurry male female wooden
        empty full whole open clean dirty busy cute pretty nice beautiful grassy snowy sunny
        left leftmost rightmost far farther farthest furthest close closer closest nearest upper
        lower lowest higher highest very most more main partial other same different visible few
        various multiple single double first second third fourth fifth last
        two three four five six seven eight nine ten""",
}
_ROLES = {word: role for role, words in _WORDS.items() for word in words.split()}
# These are nouns only where no other noun stands before them: "the top", but "cup top right".
_POSITIONS = frozenset(('right', 'middle', 'top', 'bottom', 'front', 'back', 'center'))
_INFLECTED = re.compile(r'.*[aeiouy].*(?:ing|[^e]ed)|.{3,}[^bfi]ly')
_NOT_INFLECTED = re.compile(
    r'.*thing|building|ceiling|clothing|painting|railing|awning|icing|frosting|topping|pudding'
    r'|wedding|evening|morning|duckling|earring|dumpling|moped|hundred|jelly|belly'
)


def _classify_word(word: str, previous: _Role, after_position: bool) -> _Role:
    """Guess a lower-case word's role from the word itself and from the word before it."""
    if word in _ROLES:
        return _ROLES[word]
    if word in ("'s", '\u2019s'):
        return _Role.MODIFIER if previous is _Role.NOUN else _Role.OTHER
    if not word[0].isalnum():
        return _Role.OTHER
    if word[0].isdigit() or (word in _POSITIONS and (after_position or previous is _Role.NOUN)):
        return _Role.MODIFIER
    if _INFLECTED.fullmatch(word) and not _NOT_INFLECTED.fullmatch(word):
        # "a smiling man" and "striped shirt", but "man smiling".
        is_adjective = previous in (_Role.DETERMINER, _Role.MODIFIER)
        is_adjective |= previous is _Role.OTHER and word.endswith('ed')
        return _Role.MODIFIER if is_adjective else _Role.OTHER
    return _Role.NOUN


def _split_into_phrases(text: str) -> Iterator[list[tuple[Span, _Role]]]:
    """Yield groups of adjacent words that may each hold one chunk. Some are empty."""
    phrase: list[tuple[Span, _Role]] = []
    previous, after_position = _Role.OTHER, False
    for token in _TOKEN.finditer(text):
        word = token.group().lower()
        role = _classify_word(word[-40:], previous, after_position)  # Long words match slowly.
        starts_phrase = previous is _Role.NOUN and role is _Role.MODIFIER and word[0].isalnum()
        starts_phrase &= not after_position  # "top left cup" is one chunk.
        if starts_phrase or previous is _Role.PRONOUN or role not in (_Role.MODIFIER, _Role.NOUN):
            yield phrase
            phrase = []
        if role is not _Role.OTHER:
            phrase.append((token.span(), role))
        previous, after_position = role, word in _POSITIONS
    yield phrase


def find_chunks_and_nouns(text: str) -> tuple[list[Span], list[Span]]:
    """Return the `(start, end)` character spans of the noun chunks and of the nouns in `text`."""
    chunks, nouns = [], []
    for phrase in _split_into_phrases(text):
        spans = [span for span, role in phrase if role in (_Role.NOUN, _Role.PRONOUN)]
        if spans:  # The chunk runs from the phrase's first word to its last noun or pronoun.
            chunks.append((phrase[0][0][0], spans[-1][1]))
        for span, role in phrase:
            is_position = text[slice(*span)].lower() in _POSITIONS
            if role is _Role.NOUN and (span == spans[-1] or not is_position):
                nouns.append(span)
    return chunks, nouns
