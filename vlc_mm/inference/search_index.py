"""The search index: one SQLite file, with an array for each photo and way of encoding it.

A batch is committed at a time, so an interrupted run keeps its work.
"""

import copy
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock

import numpy as np

from vlc_mm.errors import InputError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b'VLCs', 'big')
# `name` is relative to `source`, so that a folder can move. Arrays have a table of their own,
# which a look at the photos does not read.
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
_ONE_PHOTO = 'encoding = ? AND source = ? AND name = ?'
Signature = tuple[int, ...]


class SearchIndex:
    """The entries of one folder or manifest, `source`, under one `encoding`."""

    def __init__(self, database: sqlite3.Connection, source: str, encoding: str) -> None:
        self._database, self._lock = database, Lock()
        self._source, self._encoding = os.fsencode(source), encoding

    def with_encoding(self, encoding: str) -> 'SearchIndex':
        """The same source's entries under another `encoding`."""
        other = copy.copy(self)
        other._encoding = encoding
        return other

    def _entries(self, source: bytes) -> dict[str, tuple[int, Signature]]:
        query = 'SELECT name, id, size, modified_ns FROM photos WHERE encoding = ? AND source = ?'
        rows = self._database.execute(query, (self._encoding, source))
        return {os.fsdecode(name): (key, tuple(stored)) for name, key, *stored in rows}

    def _follow_move(self, signatures: dict[str, Signature]) -> None:
        """A source that has gone, and most of whose photos are here unchanged, has moved here."""
        query = 'SELECT DISTINCT source FROM photos WHERE encoding = ?'
        sources = [source for (source,) in self._database.execute(query, [self._encoding])]
        for source in () if self._source in sources else sources:
            entries = {} if os.path.exists(source) else self._entries(source)
            if 2 * sum(signatures.get(n) == own for n, (_, own) in entries.items()) > len(entries):
                with self._database as database:
                    change = 'UPDATE photos SET source = ? WHERE encoding = ? AND source = ?'
                    database.execute(change, (self._source, self._encoding, source))
                return

    def current(self, signatures: dict[str, Signature]) -> set[str]:
        """The names whose entries hold. Those of photos that have left the source are dropped."""
        self._follow_move(signatures)
        entries = self._entries(self._source)
        if gone := [[key] for name, (key, _) in entries.items() if name not in signatures]:
            with self._database as database:
                database.executemany('DELETE FROM photos WHERE id = ?', gone)
        return {name for name, (_, stored) in entries.items() if signatures.get(name) == stored}

    def _key(self, name: str) -> tuple[str, bytes, bytes]:
        return self._encoding, self._source, os.fsencode(name)

    def add(self, entries: Iterable[tuple[str, Signature, np.ndarray]]) -> None:
        with self._database as database:
            for name, signature, array in entries:
                database.execute(f'DELETE FROM photos WHERE {_ONE_PHOTO}', self._key(name))
                row = database.execute(
                    'INSERT INTO photos VALUES (NULL, ?, ?, ?, ?, ?)',
                    (*self._key(name), *signature),
                ).lastrowid
                stored = row, array.dtype.str, json.dumps(array.shape), array.tobytes()
                database.execute('INSERT INTO arrays VALUES (?, ?, ?, ?)', stored)

    def array(self, name: str) -> np.ndarray:
        query = (
            f'SELECT dtype, shape, content FROM photos JOIN arrays USING (id) WHERE {_ONE_PHOTO}'
        )
        with self._lock:
            found = self._database.execute(query, self._key(name)).fetchone()
        try:
            return np.frombuffer(bytearray(found[2]), found[0]).reshape(json.loads(found[1]))
        except (TypeError, ValueError) as error:
            raise sqlite3.DatabaseError(f'the entry of {name} is damaged') from error


def _prepare(database: sqlite3.Connection, file: Path) -> None:
    def setting(name: str) -> int:
        return database.execute(f'PRAGMA {name}').fetchone()[0]

    database.execute('PRAGMA foreign_keys = ON')
    if not setting('schema_version'):
        with database:
            database.execute('BEGIN IMMEDIATE')
            for statement in () if setting('schema_version') else _SCHEMA:
                database.execute(statement)
    if setting('application_id') != _APPLICATION_ID:
        raise InputError(f'{file} is not a search index. Give the index another name.')
    if (version := setting('user_version')) > FORMAT_VERSION:
        raise InputError(
            f'The index {file} has format version {version}, and this vlc_mm reads up to '
            f'{FORMAT_VERSION}. Upgrade vlc_mm, or give the index another name.'
        )


@contextmanager
def opened_index(file: Path, source: str, encoding: str) -> Iterator[SearchIndex]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # SQLite takes a file of one byte for an empty database, and would write over it.
        if file.is_file() and file.stat().st_size == 1:
            raise InputError(f'{file} is not a search index. Give the index another name.')
    except OSError as error:
        raise InputError(f'The index {file} cannot be made ({error}). Put it elsewhere.') from error
    try:
        with closing(sqlite3.connect(file, timeout=60, check_same_thread=False)) as database:
            _prepare(database, file)
            yield SearchIndex(database, source, encoding)
    except sqlite3.Error as error:
        raise InputError(
            f'The index {file} cannot be used ({error}). Give it another name, on a disk with '
            'room and file locks; if it is damaged, delete it, and it is built again.'
        ) from error
