"""File helpers for the whole package: opening text, listing folders, and writing atomically."""

import io
import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, TextIO
from uuid import uuid4

from vlc_mm.errors import InputError

_files_read = ContextVar[set[str | Path] | None]('files_read', default=None)


@contextmanager
def record_reads() -> Iterator[set[str | Path]]:
    """Collect the files that `open_text` and `get_file_signature` are given inside the block.

    Annotation formats find some of their files themselves, so a config does not name them all.
    """
    token = _files_read.set(files := set[str | Path]())
    try:
        yield files
    finally:
        _files_read.reset(token)


def _note_read(path: str | Path) -> None:
    if (files := _files_read.get()) is not None:
        files.add(path)


def open_text(source: Path | bytes, errors: str = 'strict') -> TextIO:
    """Open a user's file, or its bytes, as text. Line endings are left as they are.

    UTF-8, UTF-16 and UTF-32 are told apart by the first bytes, with or without a byte order mark.

    Args:
        source: The file's path, or its content.
        errors: What to do with bytes that do not decode, as in `open`.
    """
    if not isinstance(source, bytes):
        _note_read(source)
    raw: Any = io.BytesIO(source) if isinstance(source, bytes) else io.FileIO(source)
    stream = io.BufferedReader(raw)
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors, newline='')


def get_cache_folder() -> Path:
    """Return the folder for indexes: `VLC_MM_CACHE`, or else `vlc_mm` in the user's cache."""
    default = Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache', 'vlc_mm')
    return Path(os.environ.get('VLC_MM_CACHE') or default).expanduser().absolute()


def get_file_signature(path: str | Path) -> list[int] | None:
    """Return [size, modification time in ns], by which a change is noticed; None if missing."""
    _note_read(path)
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def is_manifest(item: object) -> bool:
    """Return whether `item` names a list of images, which `datasets.manifests` can read."""
    suffixes = ('.jsonl', '.ndjson', '.json', '.csv', '.tsv', '.txt')
    return isinstance(item, str) and item.lower().endswith(suffixes) and not os.path.isdir(item)


def _links_to_ancestor(folder: Path) -> bool:
    if not os.path.islink(folder):
        return False
    target = folder.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in folder.absolute().parents)


def walk_visible_files(root: str | Path) -> Iterator[tuple[str, list[str]]]:
    """Yield `(folder, file names)` for `root` and each folder below it, in sorted order.

    Hidden files and folders are skipped. Links are followed, unless they would loop.
    """

    def warn(error: OSError) -> None:
        message = f'The folder {error.filename} cannot be read ({error.strerror}), and is left out.'
        warnings.warn(message, stacklevel=1)

    for folder, subfolders, names in os.walk(root, onerror=warn, followlinks=True):
        visible = sorted(name for name in subfolders if not name.startswith(('.', '__')))
        subfolders[:] = [name for name in visible if not _links_to_ancestor(Path(folder, name))]
        yield folder, sorted(name for name in names if not name.startswith('.'))


def list_files(root: str | Path, suffixes: tuple[str, ...]) -> list[str]:
    """Return the paths of the visible files below `root` that have one of the `suffixes`."""
    paths = (os.path.join(folder, n) for folder, names in walk_visible_files(root) for n in names)
    return [path for path in paths if path.lower().endswith(suffixes)]


def _get_partial_name(path: Path) -> str:
    return f'.{path.name}.{uuid4().hex[:8]}.partial'


@contextmanager
def atomic_write(target: str | Path) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `target` only once it is complete and on the disk."""
    path = Path(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(_get_partial_name(path))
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


def _unwritable(target: str | Path, reason: object) -> InputError:
    return InputError(f'{target} cannot be written ({reason}). Choose another path.')


def _identify(path: str | Path) -> tuple[int, int] | None:
    """Return what all the names of one file have in common, or None if there is no such file."""
    try:
        # `realpath` first, because `missing/../a` leads to `a` once a writer has made `missing`.
        status = os.stat(os.path.realpath(os.path.expanduser(path)))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _refuse_inputs(targets: Iterable[str | Path], inputs: Iterable[str | Path | None]) -> None:
    existing = {identity: target for target in targets if (identity := _identify(target))}
    for source in filter(None, inputs if existing else ()):
        if (identity := _identify(source)) and (target := existing.get(identity)):
            alias = '' if str(source) == str(target) else f' ({source})'
            raise InputError(f'{target} is also an input{alias}. Put the output elsewhere.')


def check_output(
    target: str | Path, inputs: Iterable[str | Path | None] = (), is_folder: bool = False
) -> None:
    """Refuse an output that is one of a command's inputs or cannot be written. Call it early.

    Links, `~`, `..` and other spellings of a path are seen through. Nothing is left on the disk.

    Args:
        target: The path to write.
        inputs: The paths that the command reads. None, URLs and missing files are ignored. A folder
            stands only for itself, so also list the files that are read from it. They are iterated
            only if `target` exists.
        is_folder: Whether `target` is a folder to write files in.

    Raises:
        InputError: If `target` is an input, or cannot be written.
    """
    _refuse_inputs([target], inputs)
    path = Path(os.path.expanduser(target)).absolute()
    try:
        if path.exists() and not (path.is_dir() if is_folder else path.is_file()):
            raise _unwritable(target, f'it is not a {"folder" if is_folder else "regular file"}')
        folders = [path, *path.parents] if is_folder else path.parents
        trial = next(filter(os.path.lexists, folders)) / _get_partial_name(path)
        trial.touch()  # `os.access` knows nothing of quotas, or of a network file system's rules.
        trial.unlink()
    except OSError as error:
        raise _unwritable(target, error.strerror) from error


def name_picture(number: str, image: str | Path) -> str:
    """Return `NUMBER_IMAGE.png`, the name of a picture of `image` in an output folder."""
    # File names are limited in bytes, not in characters.
    stem = os.fsencode(Path(image).stem)[:150].decode(errors='ignore')
    return f'{number}_{stem}.png'


def check_picture_folder(folder: str | Path, images: Iterable[str | Path]) -> None:
    """Refuse a folder that cannot be written, or where a picture could replace one of `images`."""
    check_output(folder, is_folder=True)
    if present := list(Path(folder).expanduser().glob('[0-9]*_*.png')):
        images = set(images)
        endings = {name_picture('', image) for image in images}
        at_risk = (file for file in present if file.name.lstrip('0123456789') in endings)
        _refuse_inputs(at_risk, images)


@contextmanager
def atomic_write_output(target: str | Path) -> Iterator[BinaryIO]:
    """Like `atomic_write`, for a path that a user gave: expand `~`, and fail with `InputError`."""
    try:
        with atomic_write(Path(target).expanduser()) as file:
            yield file
    except OSError as error:
        raise _unwritable(target, error) from error


def write_output(target: str | Path, content: str | bytes) -> None:
    """Write bytes, or text as UTF-8, through `atomic_write_output`."""
    with atomic_write_output(target) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def remove_partials(folder: str | Path, name: str = '*', idle_seconds: float = 0) -> None:
    """Remove the temporary files that `atomic_write` leaves when its process is killed.

    Args:
        folder: Where to look.
        name: A glob pattern for the names of the files that were being written.
        idle_seconds: Keep the files that were modified more recently than this.
    """
    for partial in Path(folder).glob(f'.{name}.*.partial'):
        with suppress(FileNotFoundError):
            if not idle_seconds or time.time() - partial.stat().st_mtime > idle_seconds:
                partial.unlink()
