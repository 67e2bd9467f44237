"""JSON, JSON Lines and delimited text, as people and spreadsheets save them."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from vlc_mm.datasets.readers.records import IMAGE_SUFFIXES
from vlc_mm.errors import InputError

JSON_LINES = ('.jsonl', '.ndjson')
_DELIMITERS = (',', '\t', ';', '|')
_LINES_ABOVE_HEADER = 20
_SNIFFED_BYTES = 1 << 16
# The default of 131,072 would refuse a caption that only needs cutting.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


@lru_cache(4096)
def normal_name(name: str) -> str:
    return re.sub(r'[\s_-]+', '_', name.strip().lower())


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return 'utf-16'
    if b'\0' in start:
        return 'utf-16-be' if start[0] == 0 else 'utf-16-le'
    return 'utf-8-sig'


def text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open('rb') as raw:
            encoding = _encoding(raw.read(2))
        with path.open(encoding=encoding, errors='surrogateescape', newline='') as file:
            for number, line in enumerate(file, 1):
                if not line.isascii() and re.search('[\udc80-\udcff]', line):
                    raise InputError(f'{path}, line {number} is not UTF-8. Save the file as UTF-8.')
                yield line
    except (OSError, UnicodeError) as error:
        raise InputError(f'{path} cannot be read ({error}). Check the path and file.') from error


def numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, with where it stands."""
    for number, line in enumerate(text_lines(path), 1):
        if line.strip():
            yield f'{path}, line {number}', line.rstrip('\r\n')


def read_json(path: Path) -> Any:
    if not (text := ''.join(text_lines(path))).strip():
        raise InputError(f'{path} is empty. Copy or export it again.')
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        remedy = (
            'Name it .jsonl if it holds one object a line' if 'Extra' in error.msg else 'Mend it'
        )
        raise InputError(
            f'{path}, line {error.lineno} is not valid JSON ({error.msg}). {remedy}.'
        ) from error


def outer_json_keys(path: Path) -> set[str]:
    """The keys near both ends of a JSON file, which may be too large to parse for a look."""
    try:
        with path.open('rb') as file:
            start = file.read(_SNIFFED_BYTES)
            file.seek(max(0, path.stat().st_size - _SNIFFED_BYTES))
            ends = (start + file.read()).replace(b'\0', b'')
    except OSError as error:
        raise InputError(f'{path} cannot be read ({error}). Check the path and file.') from error
    return {key.decode().lower() for key in re.findall(rb'"(\w+)"\s*:', ends)}


def read_json_lines(path: Path) -> Iterator[tuple[str, dict]]:
    """Each object, with where it stands, and with its keys in lower case."""
    for where, line in numbered_lines(path):
        if not (line := line.strip().lstrip('\ufeff')):
            continue
        if line.startswith('['):
            raise InputError(f'{where} starts a JSON list. Write one object a line, with no list.')
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f'{where} is not valid JSON ({error.msg}). Write one whole object a line.'
            ) from error
        if not isinstance(row, dict):
            raise InputError(f'{where} is not a JSON object. Write one object a line.')
        yield where, {normal_name(key): value for key, value in row.items()}


def _find_header(
    path: Path, is_header: Callable[[list[str]], bool], example: str
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(text_lines(path), _LINES_ABOVE_HEADER), 1):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            if is_header(names := [normal_name(cell) for cell in cells]):
                return number, delimiter, names
    raise InputError(f'{path} has no header that names its columns. Start it with: {example}')


def _holds_a_row(cell: str, delimiter: str) -> bool:
    rows = (line.split(delimiter) for line in cell.lower().splitlines())
    return any(
        len(row) > 1 and any(c.strip().endswith(IMAGE_SUFFIXES) for c in row) for row in rows
    )


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Joined files repeat their header."""
    if cells[0][:1].lower() != names[0][:1]:
        return False
    return [normal_name(cell) for cell in cells] == names


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], example: str
) -> Iterator[tuple[str, dict]]:
    """Each row below the first line that `is_header`, by its columns' names in lower case."""
    header_line, delimiter, names = _find_header(path, is_header, example)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f'{path} has two columns named {repeated[0]!r}. Rename or remove one.')
    reader = csv.reader(
        islice(text_lines(path), header_line, None),
        delimiter=delimiter,
        skipinitialspace=delimiter != '\t',
        strict=True,
    )
    while True:
        where = f'{path}, line {header_line + reader.line_num + 1}'
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(
                f'{where} has a stray quotation mark ({error}). Put the field in quotes, and '
                'double each quotation mark inside it.'
            ) from error
        if any('\n' in cell and _holds_a_row(cell, delimiter) for cell in cells):
            raise InputError(
                f'{where} opens a quotation that runs on into the next rows. Put the field in '
                'quotes, and double each quotation mark inside it.'
            )
        if any(cells[len(names) :]):
            raise InputError(
                f'{where} has {len(cells)} fields, and the header {len(names)}. '
                f'Put a text that contains {delimiter!r} in quotes.'
            )
        if any(cells) and not _repeats(cells, names):
            cells += [''] * (len(names) - len(cells))
            yield where, dict(zip(names, cells, strict=False))
