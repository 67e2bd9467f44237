"""KiloGram's template, which makes a caption of a shape's name and its parts' names."""

import re

_HAS_ARTICLE = re.compile(r'(an?|the) ', re.IGNORECASE)
_PLURAL = re.compile(r'(\w[^sui\W]s|\b(feet|teeth|men|women|people|children))$', re.IGNORECASE)


def _with_article(phrase: str) -> str:
    if _HAS_ARTICLE.match(phrase) or _PLURAL.search(phrase):
        return phrase
    return f'{"an" if phrase[0].lower() in "aeiou" else "a"} {phrase}'


def tangram_caption(names: str) -> str:
    """'dog#ears#tail' becomes 'a dog with ears, and a tail'."""
    phrases = [_with_article(name.strip()) for name in names.split('#') if name.strip()]
    whole, *parts = phrases or [names]
    if len(parts) > 1:
        parts[-1] = f'and {parts[-1]}'
    return f'{whole} with {", ".join(parts)}' if parts else whole
