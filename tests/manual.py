"""The manual's code blocks, so that tests run the very text that readers copy."""

import re
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_FENCED = re.compile(r'^```(\w*)\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def blocks(page: str | Path, language: str) -> list[str]:
    """The `language` blocks of `page`, a path from the repository's root, in order."""
    found = [code for name, code in _FENCED.findall((_ROOT / page).read_text()) if name == language]
    assert found, f'{page} has no {language} block'
    return found


def block(page: str | Path, language: str, containing: str) -> str:
    """The one block that holds the text `containing`."""
    found = [code for code in blocks(page, language) if containing in code]
    assert len(found) == 1, f'{len(found)} {language} blocks of {page} hold {containing!r}'
    return found[0]
