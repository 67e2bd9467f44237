"""Turn KiloGram's names of a tangram and its parts into a caption, using its template."""

import re

_HAS_ARTICLE = re.compile(r'(an?|the) ', re.IGNORECASE)
_PLURAL = re.compile(r'(\w[^sui\W]s|\b(feet|teeth|men|women|people|children))$', re.IGNORECASE)


def _add_article(phrase: str) -> str:
    if _HAS_ARTICLE.match(phrase) or _PLURAL.search(phrase):
        return phrase
    return f'{"an" if phrase[0].lower() in "aeiou" else "a"} {phrase}'


def make_tangram_caption(names: str) -> str:
    """Make a caption of '#'-separated names: 'dog#ears#tail' is 'a dog with ears, and a tail'."""
    phrases = [_add_article(name.strip()) for name in names.split('#') if name.strip()]
    shape, *parts = phrases or [names]
    if len(parts) > 1:
        parts[-1] = f'and {parts[-1]}'
    return f'{shape} with {", ".join(parts)}' if parts else shape
