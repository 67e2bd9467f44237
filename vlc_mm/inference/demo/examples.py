"""Choose example phrases from the words that a model's tokenizer knows."""

from random import Random
from typing import Any, NamedTuple

from PIL import Image

from vlc_mm.datasets.scenes import world
from vlc_mm.text.noun_rules import find_chunks_and_nouns

_NUM_EXAMPLES = 3
_MAX_LISTED_WORDS = 60
_PHOTO_PHRASES = ('the person on the left', 'the dog', 'the red car')
_SCENE_PHRASES = ('the red circle', 'the blue square', 'the yellow triangle')
_SCENE = [
    world.Shape('circle', 'red', 'large', 9, 8, 26),
    world.Shape('square', 'blue', 'large', 35, 35, 24),
    world.Shape('triangle', 'yellow', 'small', 14, 37, 17),
]


class Examples(NamedTuple):
    """What the page suggests to a new user.

    Attributes:
        phrases: Up to three phrases that have only words that the model knows.
        words: The model's whole vocabulary if it is short, and otherwise empty.
        image: For a model of the drawn scenes, which cannot read photos, a scene with the phrases.
    """

    phrases: list[str]
    words: list[str]
    image: Image.Image | None = None


def _knows_every_word(tokenizer: Any, phrase: str) -> bool:
    """Return whether each word is one token. A tokenizer may spell out a word that it never saw."""
    ids = tokenizer([phrase], 64).ids[0, 1:-1].tolist()
    return len(ids) == len(phrase.split()) and tokenizer.unknown_id not in ids


def choose_examples(tokenizer: Any) -> Examples:
    """Suggest phrases about photos or about the drawn scenes, or else the vocabulary's nouns."""
    tokens = (token.removeprefix('▁') for token in tokenizer.vocabulary)
    words = list(dict.fromkeys(token for token in tokens if token.isalpha()))
    listed = words if len(words) <= _MAX_LISTED_WORDS else []
    if phrases := [phrase for phrase in _PHOTO_PHRASES if _knows_every_word(tokenizer, phrase)]:
        return Examples(phrases, listed)
    if all(_knows_every_word(tokenizer, phrase) for phrase in _SCENE_PHRASES):
        return Examples(list(_SCENE_PHRASES), listed, world.draw(_SCENE, Random(0)))
    for word in words:
        if len(word) > 2 and find_chunks_and_nouns(word)[1] and _knows_every_word(tokenizer, word):
            phrases.append(f'the {word}' if _knows_every_word(tokenizer, 'the') else word)
        if len(phrases) == _NUM_EXAMPLES:
            break
    return Examples(phrases, listed)
