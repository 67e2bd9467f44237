"""The search index: an SQLite file that caches the arrays that a model computes from each image.

An image has a separate array for each combination of model and preprocessing. The `search` module
defines the arrays' contents. Each batch is committed as it is added, so an interrupted run keeps
its work. The format version, 1, is in SQLite's `user_version`. The file system must support locks.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock

import numpy as np

from vlc_mm.errors import InputError, require_format_version

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b'VLCs', 'big')
# `name` is relative to `source`, so that a folder can move. The arrays have a table of their own,
# so that checking for changed images does not read them.
_SCHEMA = (
    """CREATE TABLE photos (
        id INTEGER PRIMARY KEY, encoding TEXT, source BLOB, name BLOB, size INTEGER,
        modified_ns INTEGER, UNIQUE (encoding, source, name))""",
    """CREATE TABLE arrays (
        id INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, dtype TEXT, shape TEXT,
        content BLOB)""",
    f'PRAGMA application_id = {_APPLICATION_ID}',
    f'PRAGMA user_version = {FORMAT_VERSION}',
)
_BY_KEY = 'WHERE encoding = ? AND source = ? AND name = ?'
# A file's size and modification time in ns, by which a change is noticed.
Signature = tuple[int, ...]


class SearchIndex:
    """The entries of one folder or manifest under one encoding, looked up by image name.

    Args:
        database: From `open_database`. One file can hold many sources and encodings.
        source: The absolute path of the folder or manifest.
        encoding: A digest of everything but the image that the arrays depend on.
    """

    def __init__(self, database: sqlite3.Connection, source: str, encoding: str) -> None:
        self._database = database
        self._source = os.fsencode(source)
        self._encoding = encoding
        self._lock = Lock()

    def _key(self, name: str) -> tuple[str, bytes, bytes]:
        return self._encoding, self._source, os.fsencode(name)

    def _read_signatures(self, source: bytes) -> dict[str, Signature]:
        query = 'SELECT name, size, modified_ns FROM photos WHERE encoding = ? AND source = ?'
        rows = self._database.execute(query, (self._encoding, source))
        return {os.fsdecode(name): (size, modified) for name, size, modified in rows}

    def _adopt_moved_source(self, signatures: dict[str, Signature]) -> None:
        """Take over the entries of a vanished source, if most of its images are here unchanged."""
        query = 'SELECT DISTINCT source FROM photos WHERE encoding = ?'
        for (source,) in self._database.execute(query, [self._encoding]).fetchall():
            stored = {} if os.path.exists(source) else self._read_signatures(source)
            if len(stored.items() & signatures.items()) > len(stored) / 2:
                update = 'UPDATE photos SET source = ? WHERE encoding = ? AND source = ?'
                with self._database:
                    self._database.execute(update, (self._source, self._encoding, source))
                return

    def sync(self, signatures: dict[str, Signature]) -> set[str]:
        """Drop the entries of images that are gone, and return the names that are up to date.

        Args:
            signatures: The current signature of each of the source's images, by name.
        """
        if not (stored := self._read_signatures(self._source)):
            self._adopt_moved_source(signatures)
            stored = self._read_signatures(self._source)
        removed = [self._key(name) for name in stored if name not in signatures]
        with self._database:
            self._database.executemany(f'DELETE FROM photos {_BY_KEY}', removed)
        return {name for name in stored if stored[name] == signatures.get(name)}

    def add(self, entries: Iterable[tuple[str, Signature, np.ndarray]]) -> None:
        """Store each (name, signature, array) in one transaction, replacing any older entry."""
        with self._database as database:
            for name, signature, array in entries:
                database.execute(f'DELETE FROM photos {_BY_KEY}', self._key(name))
                insert = 'INSERT INTO photos VALUES (NULL, ?, ?, ?, ?, ?)'
                row_id = database.execute(insert, (*self._key(name), *signature)).lastrowid
                row = (row_id, array.dtype.str, json.dumps(array.shape), array.tobytes())
                database.execute('INSERT INTO arrays VALUES (?, ?, ?, ?)', row)

    def read(self, name: str) -> np.ndarray:
        """Return an image's array. Several threads may call this at once."""
        query = f'SELECT dtype, shape, content FROM photos JOIN arrays USING (id) {_BY_KEY}'
        try:
            with self._lock:
                dtype, shape, content = self._database.execute(query, self._key(name)).fetchone()
            return np.frombuffer(bytearray(content), dtype).reshape(json.loads(shape))
        except (TypeError, ValueError) as error:
            raise sqlite3.DatabaseError(f'the entry of {name} is damaged') from error


def _prepare_database(database: sqlite3.Connection, file: Path) -> None:
    """Create the tables in a new file, and check that any other is an index that can be read."""

    def read_pragma(name: str) -> int:
        return database.execute(f'PRAGMA {name}').fetchone()[0]

    database.execute('PRAGMA foreign_keys = ON')
    # SQLite takes a file of one byte for an empty database, and would write over it.
    if not read_pragma('schema_version') and not (file.is_file() and file.stat().st_size == 1):
        with database:
            database.execute('BEGIN IMMEDIATE')
            if not read_pragma('schema_version'):  # Another process may have been faster.
                for statement in _SCHEMA:
                    database.execute(statement)
    if read_pragma('application_id') != _APPLICATION_ID:
        raise InputError(f'{file} is not a search index. Give the index another name.')
    remedy = 'Upgrade vlc_mm, or give the index another name'
    require_format_version(f'The index {file}', read_pragma('user_version'), FORMAT_VERSION, remedy)


@contextmanager
def open_database(file: Path) -> Iterator[sqlite3.Connection]:
    """Open an index file, creating it if it does not exist.

    Raises:
        InputError: If the file is not an index, or SQLite fails at any time inside the context.
    """
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f'The index {file} cannot be made ({error}). Put it elsewhere.') from error
    try:
        with closing(sqlite3.connect(file, timeout=60, check_same_thread=False)) as database:
            _prepare_database(database, file)
            yield database
    except sqlite3.Error as error:
        raise InputError(
            f'The index {file} cannot be used ({error}). Put it on a disk with free space and '
            'file locks. If it is damaged, delete it, and it will be built again.'
        ) from error
