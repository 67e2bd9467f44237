"""The caption index: a corpus in one flat file, written once and then read record by record.

The file has format version 1. It contains the records, then columns of 64-bit integers, then a JSON
footer and its length. It is read with `pread`, so a worker's memory stays constant. You can delete
it whenever no job is using it. The columns are:

- `start`: the record's offset in the file.
- `photo`, `coco`, `url`: a hash of the image's path, its COCO id plus 1, and a hash of its
  normalized URL. An unknown id or URL is 0. See `identity.py`.
- `split`: an index into the footer's `splits`.
- `sorted_pairs`: a hash of each image-text pair. Unlike the other columns, it is sorted by value.
"""

import bisect
import fcntl
import json
import logging
import mmap
import os
import struct
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from mmengine.logging import print_log

from vlc_mm.datasets.annotations import reading
from vlc_mm.datasets.annotations.base import MAX_LISTED_PROBLEMS, AnnotationSource, Record
from vlc_mm.datasets.annotations.fields import MAX_TEXT_CHARACTERS
from vlc_mm.datasets.identity import compute_photo_keys, compute_portable_key, digest
from vlc_mm.datasets.images import ByteRange
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write, get_cache_folder, get_file_signature, remove_partials

FORMAT_VERSION = 1
# Raised when a reader is corrected. An older index of one of these layouts is then written again.
# Other indexes stay, since a published corpus is slow to read and its runs must be able to resume.
_READER_VERSION = 2
_CORRECTED_LAYOUTS = ('table', 'JSON Lines', 'JSON list', 'Parquet', 'Arrow', 'Flickr tokens',
                      'images with .txt captions')  # fmt: skip
# The lengths of the name and the text; then the container, offset and size of a stored image.
_HEADER = struct.Struct('<IIiqq')
_UINT64 = struct.Struct('<Q')
_MAX_READ_BYTES = 1 << 30  # Linux reads at most 2 GiB at once.
# A container is a position in the footer's list of shards, or one of these.
_SEPARATE_FILE, _THIS_INDEX = -1, -2
_TALLIES = (
    'layout',
    'problem_count',
    'is_refused',
    'absent',
    'shards',
    'damaged_shards',
    'watched',
)


def _hash_pair(name: str, text: str) -> int:
    return digest(f'{name}\0{text.lower()}')


class _Writer:
    """Writes an index: call `add` for each record, and then `finish`."""

    def __init__(
        self, file: BinaryIO, source: AnnotationSource, texts_per_image: int | None
    ) -> None:
        self.file = file
        self.source = source
        self.texts_per_image = texts_per_image
        names = ('start', 'photo', 'coco', 'url', 'split', 'sorted_pairs')
        self.columns = {name: array('Q') for name in names}
        self.containers: dict[str, int] = {}
        self.splits: dict[str, int] = {}
        self.text_counts: Counter[str] = Counter()
        self.truncated = self.size = 0
        self.current_image: tuple | None = None

    def _write(self, data: bytes) -> int:
        """Append `data`, and return the offset at which it starts."""
        self.size += self.file.write(data)
        return self.size - len(data)

    def _start_image(self, record: Record) -> None:
        """Compute the name, keys and location that consecutive captions of an image share."""
        self.name = name = os.path.normpath(record.image)
        url, coco_id = record.url, None
        if info := self.source.known_images.get(os.path.splitext(os.path.basename(name))[0]):
            url, coco_id = url or info.url, info.coco_id
        photo_keys = compute_photo_keys(f'{self.source.image_root}/{name}', url, coco_id)
        self.keys = (digest(name), *photo_keys)
        self.location = (_SEPARATE_FILE, 0, 0)
        if isinstance(stored := record.stored, bytes):
            if not self.size:
                message = f'Copying the images of {self.source.path} to its index in VLC_MM_CACHE.'
                print_log(message, logger='current', level=logging.WARNING)
            self.location = (_THIS_INDEX, self._write(stored), len(stored))
        elif stored is not None:
            container = self.containers.setdefault(stored.file, len(self.containers))
            self.location = (container, stored.offset, stored.size)

    def add(self, record: Record) -> None:
        """Write a record, unless its image already has `texts_per_image` of them."""
        if (image := (record.image, record.url, record.stored)) != self.current_image:
            self.current_image = image
            self._start_image(record)
        if self.texts_per_image is not None:
            self.text_counts[self.name] += 1
            if self.text_counts[self.name] > self.texts_per_image:
                self.source.count('text(s) beyond texts_per_image are left out', record.where)
                return
        self.truncated += len(record.text) > MAX_TEXT_CHARACTERS
        text = record.text[:MAX_TEXT_CHARACTERS].encode(errors='replace')
        name = self.name.encode(errors='surrogatepass')
        start = self._write(_HEADER.pack(len(name), len(text), *self.location) + name + text)
        split = self.splits.setdefault(record.split, len(self.splits))
        values = (start, *self.keys, split, _hash_pair(self.name, text.decode()))
        for column, value in zip(self.columns.values(), values, strict=True):
            column.append(value)

    def finish(self) -> None:
        """Write the columns and the footer."""
        columns = {name: np.frombuffer(values, np.uint64) for name, values in self.columns.items()}
        columns['sorted_pairs'].sort()
        footer = dict(
            format_version=FORMAT_VERSION,
            samples=len(columns['start']),
            columns={name: self._write(c.astype('<u8').tobytes()) for name, c in columns.items()},
            containers=list(self.containers),
            splits=list(self.splits),
            truncated=self.truncated,
            reader_version=_READER_VERSION,
            problems=self.source.problems[:MAX_LISTED_PROBLEMS],
            notes=self.source.list_notes(),
            **{name: getattr(self.source, name) for name in _TALLIES},
        )
        encoded = json.dumps(footer).encode()
        self._write(encoded + _UINT64.pack(len(encoded)))


class CaptionIndex:
    """An open index file. `index[row]` is a `Record` with its `image`, `text` and `stored`.

    Attributes:
        metadata: The footer: `samples`, `splits`, and the tallies of its `AnnotationSource`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = os.open(path, os.O_RDONLY)
        end = os.fstat(self._file).st_size - _UINT64.size
        length = min(self._read_number(end), end)
        self.metadata: dict[str, Any] = json.loads(os.pread(self._file, length, end - length))

    def __del__(self) -> None:
        with suppress(Exception):  # The file never opened, or the interpreter is closing.
            os.close(self._file)

    def __reduce__(self) -> tuple:
        return CaptionIndex, (self.path,)

    def __len__(self) -> int:
        return self.metadata['samples']

    def _read_number(self, offset: int) -> int:
        return _UINT64.unpack(os.pread(self._file, _UINT64.size, offset))[0]

    def _read_cell(self, column: str, row: int) -> int:
        return self._read_number(self.metadata['columns'][column] + row * _UINT64.size)

    def column(self, name: str) -> np.ndarray:
        """Read a whole column, as a uint64 array of shape (len(self),)."""
        start = self.metadata['columns'][name]
        end = start + len(self) * _UINT64.size
        offsets = range(start, end, _MAX_READ_BYTES)
        chunks = (os.pread(self._file, min(_MAX_READ_BYTES, end - at), at) for at in offsets)
        return np.frombuffer(b''.join(chunks), '<u8')

    def fetch_image(self, stored: ByteRange) -> ByteRange | bytes:
        """Return the bytes of an image that lies inside this index, and other ranges unchanged.

        The bytes are read here because the index's path may by now lead to a newer file.
        """
        is_inside = stored.file == str(self.path)
        return os.pread(self._file, stored.size, stored.offset) if is_inside else stored

    def __getitem__(self, row: int) -> Record:
        start = self._read_cell('start', row)
        header = os.pread(self._file, _HEADER.size, start)
        name_size, text_size, container, offset, size = _HEADER.unpack(header)
        data = os.pread(self._file, name_size + text_size, start + _HEADER.size)
        record = Record(data[:name_size].decode(errors='surrogatepass'), data[name_size:].decode())
        if container != _SEPARATE_FILE:
            file = self.path if container == _THIS_INDEX else self.metadata['containers'][container]
            record.stored = ByteRange(str(file), offset, size)
        return record

    def has_pair(self, image: str, text: str) -> bool:
        """Return whether `text` is a caption of `image`, ignoring case, by a binary search."""
        key = _hash_pair(image, text)
        read_key = partial(self._read_cell, 'sorted_pairs')
        row = bisect.bisect_left(range(len(self)), key, key=read_key)
        return row < len(self) and read_key(row) == key

    def read_portable_keys(self, folders: Sequence[str]) -> np.ndarray:
        """Return each row's `compute_portable_key`, as a uint64 array of shape (len(self),).

        That is the `photo` column, except where a name is absolute, as in folders and shards.
        """
        keys, starts = self.column('photo').copy(), self.column('start').astype(np.int64)
        with mmap.mmap(self._file, 0, access=mmap.ACCESS_READ) as content:
            initials = np.frombuffer(content, np.uint8)[starts + _HEADER.size]
            rows = np.flatnonzero(initials == ord('/'))
            _, firsts, inverse = np.unique(keys[rows], return_index=True, return_inverse=True)
            portable = array('Q')
            for start in starts[rows[firsts]].tolist():
                name_size, name_start = _HEADER.unpack_from(content, start)[0], start + _HEADER.size
                name = content[name_start : name_start + name_size].decode(errors='surrogatepass')
                portable.append(compute_portable_key(name, folders))
        keys[rows] = np.array(portable, dtype=np.uint64)[inverse]
        return keys

    def mask_splits(self, accepts: Callable[[str], bool]) -> np.ndarray:
        """Return a boolean mask of shape (len(self),): the rows whose split's name is accepted."""
        accepted = np.array([accepts(name) for name in self.metadata['splits']], dtype=bool)
        return accepted[self.column('split')] if len(accepted) > 1 else accepted.repeat(len(self))


def _is_misread(index: CaptionIndex) -> bool:
    """Return whether an index is from a reader since corrected, and is quick to write again."""
    is_old = index.metadata.get('reader_version', 1) < _READER_VERSION
    holds_images = len(index) and index[0].stored
    return is_old and index.metadata['layout'] in _CORRECTED_LAYOUTS and not holds_images


def _open_if_current(path: Path, source: AnnotationSource) -> CaptionIndex | None:
    """Return the index at `path`, unless it is missing, damaged or older than its files."""
    with suppress(OSError, ValueError, LookupError, TypeError, struct.error):
        index = CaptionIndex(path)
        watched = index.metadata['watched']
        complete = watched.keys() >= set(map(os.path.abspath, reading.expand_pattern(source.path)))
        unchanged = (get_file_signature(file) == recorded for file, recorded in watched.items())
        # `check-data` goes on past rows at which training has to stop.
        is_refused = index.metadata.get('is_refused') and not source.lists_problems
        if complete and all(unchanged) and not is_refused and not _is_misread(index):
            return index
    return None


@contextmanager
def _lock_for_writing(path: Path) -> Iterator[None]:
    """Make other ranks wait for the first. On a disk with no locks, each writes the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix('.lock').open('a') as lock:
        with suppress(OSError):
            fcntl.lockf(lock, fcntl.LOCK_EX)
        # Some disks lock within a node only, so a fresh file may be another node's.
        remove_partials(path.parent, path.name, idle_seconds=3600)
        yield


def open_index(
    source: AnnotationSource,
    texts_per_image: int | None = None,
    reader: Callable[[AnnotationSource], Iterator[Record]] = reading.stream_records,
    cache_tag: str = 'read_captions',
) -> CaptionIndex:
    """Return the index of `source`, writing it first if it is missing or its files have changed.

    Args:
        source: The annotations.
        texts_per_image: Keep only each image's first texts.
        reader: Yields the records to index.
        cache_tag: Stands for `reader` in the index's file name. Users' caches depend on its value.

    Raises:
        InputError: If the annotations cannot be read, or the cache cannot be written.
    """
    paths = [p and os.path.abspath(p) for p in (source.path, source.image_root, source.image_info)]
    # A named or a user's format may read the same file differently, so it gets its own index.
    formats = [source.format] if source.format else reading.detect_custom_formats(source)
    key = digest(repr((paths, source.image_name, texts_per_image, cache_tag, *formats)))
    path = get_cache_folder() / f'{key:016x}.v{FORMAT_VERSION}.index'
    if (index := _open_if_current(path, source)) is not None:
        return index
    try:
        with _lock_for_writing(path):
            if (index := _open_if_current(path, source)) is not None:
                return index
            print_log(f'Indexing {source.path} into {path}', logger='current')
            with atomic_write(path) as file:
                writer = _Writer(file, source, texts_per_image)
                for record in reader(source):
                    writer.add(record)
                writer.finish()
            return CaptionIndex(path)
    except OSError as error:
        raise InputError(
            f'The index of {source.path} cannot be written in {path.parent} ({error}). '
            'Set VLC_MM_CACHE to a folder with room, which all nodes share.'
        ) from error
