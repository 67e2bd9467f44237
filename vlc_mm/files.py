"""Files that appear whole or not at all."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from vlc_mm.errors import InputError


@contextmanager
def atomic_write(target: str | Path) -> Iterator[BinaryIO]:
    path = Path(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f'.{path.name}.{uuid4().hex[:8]}.partial')
    try:
        with partial.open('wb') as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def atomic_write_output(target: str | Path) -> Iterator[BinaryIO]:
    """As `atomic_write`, at a place that a user chose."""
    try:
        with atomic_write(Path(target).expanduser()) as file:
            yield file
    except OSError as error:
        raise InputError(f'{target} cannot be written ({error}). Choose another place.') from error


def remove_partials(folder: str | Path, name: str = '*', idle_seconds: float = 0) -> None:
    """Remove what killed writers left behind."""
    for partial in Path(folder).glob(f'.{name}.*.partial'):
        with suppress(FileNotFoundError):
            if not idle_seconds or time.time() - partial.stat().st_mtime > idle_seconds:
                partial.unlink()
