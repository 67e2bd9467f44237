"""Captions in one flat file, written once and then read record by record.

The file holds the records, then columns of 64-bit integers, then a JSON footer and its length. It
is read with `pread`, so a worker's memory does not grow with what it has read.
"""

import bisect
import fcntl
import json
import logging
import os
import struct
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from mmengine.logging import print_log

from vlc_mm.datasets.identity import digest, photo_keys
from vlc_mm.datasets.images import ByteRange
from vlc_mm.datasets.readers.captions import matching_files, read_captions
from vlc_mm.datasets.readers.records import MAX_TEXT_CHARACTERS, Caption
from vlc_mm.datasets.readers.source import AnnotationSource, signature
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write, remove_partials

FORMAT_VERSION = 1
# The lengths of the name and the text; then the container, offset and size of a stored image.
_RECORD = struct.Struct('<IIiqq')
_NUMBER = struct.Struct('<Q')
_PIECE = 1 << 30  # Linux reads at most 2 GiB at once.
_OWN_FILE, _THIS_INDEX = -1, -2
_REPORTED = ('layout', 'problems', 'problem_count', 'absent', 'shards', 'damaged_shards', 'watched')
Reader = Callable[[AnnotationSource], Iterator[Caption]]


def cache_folder() -> Path:
    default = Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache', 'vlc_mm')
    return Path(os.environ.get('VLC_MM_CACHE') or default).expanduser().absolute()


def _pair_key(name: str, text: str) -> int:
    return digest(f'{name}\0{text.lower()}')


class _Writer:
    def __init__(
        self, file: BinaryIO, source: AnnotationSource, texts_per_image: int | None
    ) -> None:
        self.file, self.source, self.texts_per_image = file, source, texts_per_image
        names = ('start', 'photo', 'coco', 'url', 'split', 'sorted_pairs')
        self.columns = {name: array('Q') for name in names}
        self.containers: dict[str, int] = {}
        self.splits: dict[str, int] = {}
        self.texts_of: Counter[str] = Counter()
        self.truncated = self.written = 0
        self._image: tuple | None = None

    def _write(self, data: bytes) -> int:
        self.file.write(data)
        self.written += len(data)
        return self.written - len(data)

    def _turn_to(self, caption: Caption) -> None:
        """Captions of one image mostly follow each other, and share this work."""
        self.name = name = os.path.normpath(caption.image)
        url, coco_id = caption.url, None
        if info := self.source.known_images.get(os.path.splitext(os.path.basename(name))[0]):
            url, coco_id = url or info.url, info.coco_id
        self.keys = (digest(name), *photo_keys(f'{self.source.image_root}/{name}', url, coco_id))
        self.place = (_OWN_FILE, 0, 0)
        if isinstance(stored := caption.stored, bytes):
            if not self.written:
                message = (
                    f'Copying the images of {self.source.path} into its index, in VLC_MM_CACHE.'
                )
                print_log(message, logger='current', level=logging.WARNING)
            self.place = (_THIS_INDEX, self._write(stored), len(stored))
        elif stored is not None:
            container = self.containers.setdefault(stored.file, len(self.containers))
            self.place = (container, stored.offset, stored.size)

    def add(self, caption: Caption) -> None:
        if (image := (caption.image, caption.url, caption.stored)) != self._image:
            self._image = image
            self._turn_to(caption)
        if self.texts_per_image is not None:
            self.texts_of[self.name] += 1
            if self.texts_of[self.name] > self.texts_per_image:
                return
        self.truncated += len(caption.text) > MAX_TEXT_CHARACTERS
        # JSON can hold half of an emoji, which no tokenizer accepts.
        text = caption.text[:MAX_TEXT_CHARACTERS].encode(errors='replace')
        name = self.name.encode(errors='surrogatepass')
        start = self._write(_RECORD.pack(len(name), len(text), *self.place) + name + text)
        split = self.splits.setdefault(caption.split, len(self.splits))
        values = (start, *self.keys, split, _pair_key(self.name, text.decode()))
        for column, value in zip(self.columns.values(), values, strict=True):
            column.append(value)

    def finish(self) -> None:
        columns = {name: np.frombuffer(values, np.uint64) for name, values in self.columns.items()}
        columns['sorted_pairs'].sort()
        source = self.source
        footer = dict(
            format_version=FORMAT_VERSION,
            samples=len(columns['start']),
            columns={name: self._write(c.astype('<u8').tobytes()) for name, c in columns.items()},
            containers=[*self.containers],
            splits=[*self.splits],
            truncated=self.truncated,
            **{name: getattr(source, name) for name in _REPORTED},
        )
        encoded = json.dumps(footer).encode()
        self._write(encoded + _NUMBER.pack(len(encoded)))


class CaptionIndex:
    """`facts` is the footer: `samples`, `layout`, `splits`, `problems` and so on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = os.open(path, os.O_RDONLY)
        end = os.fstat(self._file).st_size - _NUMBER.size
        length = min(self._number(end), end)
        self.facts: dict[str, Any] = json.loads(os.pread(self._file, length, end - length))

    def __del__(self) -> None:
        with suppress(Exception):  # The file never opened, or the interpreter is closing.
            os.close(self._file)

    def __reduce__(self) -> tuple:
        return CaptionIndex, (self.path,)

    def __len__(self) -> int:
        return self.facts['samples']

    def _number(self, offset: int) -> int:
        return _NUMBER.unpack(os.pread(self._file, _NUMBER.size, offset))[0]

    def _cell(self, column: str, row: int) -> int:
        return self._number(self.facts['columns'][column] + row * _NUMBER.size)

    def column(self, name: str) -> np.ndarray:
        start, size = self.facts['columns'][name], len(self) * _NUMBER.size
        pieces = (min(_PIECE, size - at) for at in range(0, size, _PIECE))
        data = (os.pread(self._file, piece, start + n * _PIECE) for n, piece in enumerate(pieces))
        return np.frombuffer(b''.join(data), '<u8')

    def fetch(self, stored: ByteRange) -> ByteRange | bytes:
        """The bytes of an image inside this file, whose path may by now lead to a newer index."""
        own = stored.file == str(self.path)
        return os.pread(self._file, stored.size, stored.offset) if own else stored

    def __getitem__(self, row: int) -> Caption:
        start = self._cell('start', row)
        name_size, text_size, container, *place = _RECORD.unpack(
            os.pread(self._file, _RECORD.size, start)
        )
        data = os.pread(self._file, name_size + text_size, start + _RECORD.size)
        name, stored = data[:name_size].decode(errors='surrogatepass'), None
        if container != _OWN_FILE:
            file = self.path if container == _THIS_INDEX else self.facts['containers'][container]
            stored = ByteRange(str(file), *place)
        return Caption(name, data[name_size:].decode(), stored=stored)

    def has_pair(self, image: str, text: str) -> bool:
        key = _pair_key(image, text)
        row = bisect.bisect_left(range(len(self)), key, key=lambda r: self._cell('sorted_pairs', r))
        return row < len(self) and self._cell('sorted_pairs', row) == key

    def rows_in(self, splits: Callable[[str], bool]) -> np.ndarray:
        """Booleans: the rows whose split's name passes."""
        passes = np.array([splits(name) for name in self.facts['splits']], dtype=bool)
        return passes[self.column('split')] if len(passes) > 1 else passes.repeat(len(self))


def _current(path: Path, source: AnnotationSource) -> CaptionIndex | None:
    with suppress(OSError, ValueError, LookupError, TypeError, struct.error):
        index = CaptionIndex(path)
        watched = index.facts['watched']
        complete = all(os.path.abspath(file) in watched for file in matching_files(source.path))
        if complete and all(signature(file) == seen for file, seen in watched.items()):
            return index
    return None


@contextmanager
def _one_writer(path: Path) -> Iterator[None]:
    """Ranks wait for the first. Where the disk has no locks, each writes the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix('.lock').open('a') as lock:
        with suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)
        # Some disks lock within a node only, so a fresh file may be another node's.
        remove_partials(path.parent, path.name, idle_seconds=3600)
        yield


def open_index(
    source: AnnotationSource, texts_per_image: int | None = None, reader: Reader = read_captions
) -> CaptionIndex:
    """The index of `source`, written first if it is missing or its files have changed."""
    places = [p and os.path.abspath(p) for p in (source.path, source.image_root, source.image_info)]
    key = digest(repr((places, source.image_name, texts_per_image, reader.__name__)))
    path = cache_folder() / f'{key:016x}.v{FORMAT_VERSION}.index'
    if (index := _current(path, source)) is not None:
        return index
    try:
        with _one_writer(path):
            if (index := _current(path, source)) is not None:
                return index
            print_log(f'Indexing {source.path} into {path}', logger='current')
            with atomic_write(path) as file:
                writer = _Writer(file, source, texts_per_image)
                for caption in reader(source):
                    writer.add(caption)
                writer.finish()
            return CaptionIndex(path)
    except OSError as error:
        raise InputError(
            f'The index of {source.path} cannot be written in {path.parent} ({error}). '
            'Set VLC_MM_CACHE to a folder with room, which all nodes share.'
        ) from error
