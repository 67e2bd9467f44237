"""How the inference commands deliver results: lines on the standard output, and pictures."""

import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write_output, check_output, check_picture_folder, name_picture

_FORMATS = {'.png': 'PNG', '.jpg': 'JPEG', '.jpeg': 'JPEG', '.webp': 'WEBP', '.pdf': 'PDF'}


def print_line(stream: TextIO, value: Any) -> None:
    """Print a dict as JSON and anything else as text, without garbling a progress bar.

    Characters that the stream cannot encode are escaped.
    """
    from tqdm import tqdm

    text = json.dumps(value) if isinstance(value, dict) else str(value)
    encoding = stream.encoding or 'utf-8'
    shares_terminal = stream.isatty() and sys.stderr.isatty()
    with tqdm.external_write_mode(sys.stderr) if shares_terminal else nullcontext():
        print(text.encode(encoding, 'backslashreplace').decode(encoding), file=stream, flush=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each of our own warnings as one line, and hide those of other libraries."""
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        warnings.filterwarnings('default', category=UserWarning, module=r'vlc_mm\.')
        warnings.showwarning = lambda message, *_: print_line(sys.stderr, f'warning: {message}')
        yield


@contextmanager
def results_stream() -> Iterator[TextIO]:
    """Yield the standard output for results, and send all other printing to standard error."""
    stdout = sys.stdout
    with plain_warnings(), redirect_stdout(sys.stderr):
        yield stdout


def _resolve(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


class ImageWriter:
    """Saves pictures where `--out` says, and checks that path before any work is done.

    Args:
        out: An image file for one picture, or a folder for any number.
        count: How many pictures there will be.
        inputs: The paths of the input files and folders. `out` may not be one of them or lie in
            one, or the next run would read the pictures as inputs.

    Raises:
        InputError: If `out` is unsuitable, or an input is a pipe and so cannot be read twice.
    """

    def __init__(self, out: str, count: int, inputs: Iterable[str]) -> None:
        path, suffix = _resolve(out), Path(out).suffix.lower()
        self.out = out
        self.is_file = suffix in _FORMATS and not os.path.isdir(path)
        self.num_digits = len(str(count))
        self.saved: list[Path] = []
        if self.is_file and count > 1:
            raise InputError(f'--out {out} cannot hold {count} pictures. Give a folder.')
        looks_like_file = os.path.isfile(path) or (suffix[1:].isalpha() and not os.path.isdir(path))
        if looks_like_file and not self.is_file:
            raise InputError(f'--out {out} is neither a folder nor a {", ".join(_FORMATS)} file.')
        sources = dict.fromkeys(inputs)
        for source in sources:
            if path.is_relative_to(resolved := _resolve(source)):
                problem = 'is also an input' if path == resolved else f'lies in the input {source}'
                raise InputError(f'--out {out} {problem}. Put it elsewhere.')
            if os.path.exists(source) and Path(source).is_fifo():
                raise InputError(f'{source} is a pipe, and drawing reads it again. Give a file.')
        (check_output if self.is_file else check_picture_folder)(out, sources)

    def save(self, picture: Any, index: int = 0, image_name: str = 'picture') -> str:
        """Save a PIL image, and return its path. In a folder, it is named `NUMBER_IMAGE.png`."""
        name = name_picture(f'{index + 1:0{self.num_digits}d}', image_name)
        path = Path(self.out) if self.is_file else Path(self.out, name)
        with atomic_write_output(path) as file:
            picture.save(file, _FORMATS[path.suffix.lower()], quality=92)
        self.saved.append(path)
        return str(path)

    def print_summary(self) -> None:
        """Say on standard error what has been saved, if anything."""
        if len(self.saved) == 1:
            print(f'Wrote {self.saved[0]}', file=sys.stderr)
        elif self.saved:
            print(f'Wrote {len(self.saved)} pictures in {self.out}', file=sys.stderr)
