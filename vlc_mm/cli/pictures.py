"""Where `--out` puts pictures."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlc_mm.errors import InputError
from vlc_mm.files import written_for_user

_FORMATS = {'.png': 'PNG', '.jpg': 'JPEG', '.jpeg': 'JPEG', '.webp': 'WEBP', '.pdf': 'PDF'}


def _same(one: str | Path, other: str | Path) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


class Album:
    """A file for one picture, or a folder for any number. No input is ever written over."""

    def __init__(self, out: str | None, count: int, inputs: Sequence[str]) -> None:
        self.out, self.digits, self.saved = out, len(str(count)), 0
        if out is None:
            return
        path = Path(out).expanduser()
        self.is_file = path.suffix.lower() in _FORMATS and not path.is_dir()
        if self.is_file and count > 1:
            raise InputError(
                f'--out {out} holds one picture, and there are {count}. Give a folder.'
            )
        named_as_file = path.is_file() or (path.suffix[1:].isalpha() and not path.is_dir())
        if not self.is_file and named_as_file:
            raise InputError(f'--out {out} is neither a folder nor a {", ".join(_FORMATS)} file.')
        if any(_same(out, given) for given in inputs if os.path.exists(given)):
            raise InputError(f'--out {out} is also an input. Give it another name.')

    def add(self, picture: Any, place: int = 0, image: str = 'picture') -> str:
        name = f'{place + 1:0{self.digits}d}_{Path(image).stem[:100]}.png'
        path = Path(str(self.out)) if self.is_file else Path(str(self.out), name)
        if _same(path, image):
            raise InputError(f'--out {self.out} is also an input. Give it another name.')
        with written_for_user(path) as file:
            picture.save(file, _FORMATS[path.suffix.lower()], quality=92)
        self.saved, self.last = self.saved + 1, path
        return str(path)

    def announce(self) -> None:
        if self.saved:
            where = self.last if self.saved == 1 else f'{self.saved} pictures in {self.out}'
            print(f'Wrote {where}', file=sys.stderr)
