"""Where `--out` puts pictures."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write_output

_FORMATS = {'.png': 'PNG', '.jpg': 'JPEG', '.jpeg': 'JPEG', '.webp': 'WEBP', '.pdf': 'PDF'}


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


class ImageWriter:
    """A file for one picture, or a folder for any number.

    `inputs` are the photos and the folders that were given. None is written over or into, or the
    next run would take the pictures for photos.
    """

    def __init__(self, out: str | None, count: int, inputs: Iterable[Any]) -> None:
        self.out, self.digits, self.saved = out, len(str(count)), 0
        if out is None:
            return
        path, suffix = _real(out), Path(out).suffix.lower()
        self.is_file = suffix in _FORMATS and not os.path.isdir(path)
        if self.is_file and count > 1:
            raise InputError(
                f'--out {out} holds one picture, and there are {count}. Give a folder.'
            )
        named_as_file = os.path.isfile(path) or (suffix[1:].isalpha() and not os.path.isdir(path))
        if not self.is_file and named_as_file:
            raise InputError(f'--out {out} is neither a folder nor a {", ".join(_FORMATS)} file.')
        for given in dict.fromkeys(inputs):
            if path.is_relative_to(real := _real(given)):
                place = 'is also an input' if path == real else f'lies in the input {given}'
                raise InputError(f'--out {out} {place}. Put it elsewhere.')
            if os.path.exists(given) and Path(given).is_fifo():
                raise InputError(f'{given} is a pipe, and drawing reads it again. Give a file.')

    def add(self, picture: Any, place: int = 0, image: str = 'picture') -> str:
        stem = os.fsencode(Path(image).stem)[:150].decode(errors='ignore')
        name = f'{place + 1:0{self.digits}d}_{stem}.png'
        path = Path(str(self.out)) if self.is_file else Path(str(self.out), name)
        with atomic_write_output(path) as file:
            picture.save(file, _FORMATS[path.suffix.lower()], quality=92)
        self.saved, self.last = self.saved + 1, path
        return str(path)

    def announce(self) -> None:
        if self.saved:
            where = self.last if self.saved == 1 else f'{self.saved} pictures in {self.out}'
            print(f'Wrote {where}', file=sys.stderr)
