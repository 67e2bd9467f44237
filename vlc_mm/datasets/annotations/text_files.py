"""Parsers for JSON, JSON Lines and delimited text, as people and spreadsheets save them.

Those that go line by line yield `(where, value)`, where `where` is 'PATH, line N'. All raise an
`InputError` for a file that cannot be read or parsed.
"""

import ast
import csv
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlc_mm.datasets.images import IMAGE_SUFFIXES
from vlc_mm.errors import InputError
from vlc_mm.files import open_text

JSON_LINES = ('.jsonl', '.ndjson')
TABLE_SUFFIXES = ('.csv', '.tsv', '.txt', '.token')
_DELIMITERS = (',', '\t', ';', '|')
_MAX_LINES_ABOVE_HEADER = 20
_SNIFFED_BYTES = 1 << 16
_REQUOTE = 'Put the field in quotes, and double each quotation mark inside it.'
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEMS = rf'\s*(?:(?:{_STRING})\s*(?:,\s*)?)*'
_TEXT_LIST = re.compile(rf'\[{_ITEMS}\]|\(\s*(?:{_STRING})\s*,{_ITEMS}\)')
_HeaderTest = Callable[[list[str]], bool]
_FaultHandler = Callable[[InputError], None]
# The default of 131,072 would refuse a caption that only needs cutting.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


def raise_fault(error: InputError) -> None:
    """Stop at a faulty row, which is what the parsers do by default."""
    raise error


@lru_cache(4096)
def _normalise_name(name: str) -> str:
    return re.sub(r'[\s_-]+', '_', name.strip().lower())


def normalise_keys(row: dict) -> dict:
    """Return `row` with its keys in snake case, so that 'File Name' becomes 'file_name'."""
    return {_normalise_name(key): value for key, value in row.items()}


def read_lines(path: Path) -> Iterator[str]:
    """Yield every line of a Unicode text file, with its line ending."""
    try:
        # Escaping the bad bytes, and then looking for them, tells us which line they are on.
        with open_text(path, errors='surrogateescape') as file:
            for number, line in enumerate(file, 1):
                if not line.isascii() and re.search('[\udc80-\udcff]', line):
                    raise InputError(f'{path}, line {number} is not UTF-8. Save the file as UTF-8.')
                yield line
    except (OSError, UnicodeError) as error:
        raise InputError(f'{path} cannot be read ({error}). Check the path and file.') from error


def read_numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield `(where, line)` for each line that is not blank, without its line ending."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield f'{path}, line {number}', line.rstrip('\r\n')


def read_json(path: Path, object_hook: Callable[[dict], Any] | None = None) -> Any:
    """Return the parsed content of a JSON file. `object_hook` is as in `json.loads`."""
    if not (text := ''.join(read_lines(path))).strip():
        raise InputError(f'{path} is empty. Copy or export it again.')
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        fix = 'Name it .jsonl if it holds one object a line' if 'Extra' in error.msg else 'Fix it'
        where = f'{path}, line {error.lineno}'
        raise InputError(f'{where} is not valid JSON ({error.msg}). {fix}.') from error


def sniff_json_keys(path: Path) -> set[str]:
    """Return the keys, in lower case, near both ends of a JSON file, without parsing it."""
    try:
        with path.open('rb') as file:
            start = file.read(_SNIFFED_BYTES)
            file.seek(max(0, path.stat().st_size - _SNIFFED_BYTES))
            ends = (start + file.read()).replace(b'\0', b'')  # UTF-16 pads ASCII with zeros.
    except OSError as error:
        raise InputError(f'{path} cannot be read ({error}). Check the path and file.') from error
    return {key.decode().lower() for key in re.findall(rb'"(\w+)"\s*:', ends)}


def _parse_object(line: str, where: str) -> dict:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f'{where} is not valid JSON ({error.msg}). Write one whole object a line.'
        ) from error
    if not isinstance(row, dict):
        raise InputError(f'{where} is not a JSON object. Write one object a line.')
    return normalise_keys(row)


def read_json_lines(
    path: Path, on_fault: _FaultHandler = raise_fault
) -> Iterator[tuple[str, dict]]:
    """Yield `(where, object)` for each line of a JSON Lines file, with normalised keys.

    Args:
        path: The file.
        on_fault: As for `read_table`.
    """
    is_first = True
    for where, line in read_numbered_lines(path):
        # Files that were joined have a byte order mark in the middle.
        if not (line := line.strip().lstrip('\ufeff')):
            continue
        if is_first and line.startswith('['):
            raise InputError(f'{where} starts a JSON list. Write one object a line, with no list.')
        is_first = False
        try:
            row = _parse_object(line, where)
        except InputError as error:
            on_fault(error)
        else:
            yield where, row


def _find_header(path: Path, is_header: _HeaderTest, example: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its normalised column names."""
    for number, line in enumerate(islice(read_lines(path), _MAX_LINES_ABOVE_HEADER), 1):
        for delimiter in _DELIMITERS:
            reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            if is_header(names := [_normalise_name(cell) for cell in next(reader, [])]):
                return number, delimiter, names
    raise InputError(f'{path} has no header that names its columns. Start it with: {example}')


def _contains_row(cell: str, delimiter: str) -> bool:
    """Return whether a cell has swallowed a row, as happens after an unclosed quotation mark."""
    rows = (line.split(delimiter) for line in cell.lower().splitlines() if delimiter in line)
    return any(part.strip().endswith(IMAGE_SUFFIXES) for row in rows for part in row)


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Return whether a row is the header again, as in files that were joined."""
    # The first letter settles nearly every row, at much less cost.
    return cells[0][:1].lower() == names[0][:1] and list(map(_normalise_name, cells)) == names


def _split_rows(
    lines: Iterator[tuple[int, str]], delimiter: str
) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each row's line number, with its cells or with what is wrong with its quotes."""
    unread: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def take_line() -> str | None:
        if (numbered := unread.popleft() if unread else next(lines, None)) is None:
            return None
        taken.append(numbered)
        return numbered[1]

    options: dict[str, Any] = dict(delimiter=delimiter, skipinitialspace=delimiter != '\t')
    while (line := take_line()) is not None:
        row: list[str] | str = line.split(delimiter)
        if '"' in line:
            try:
                row = next(csv.reader(chain([line], iter(take_line, None)), strict=True, **options))
            except csv.Error as error:
                # Most programs put no quotes round the fields of tab-separated text.
                row = row if delimiter == '\t' else f'has a stray quotation mark ({error})'
                unread.extendleft(reversed(taken[1:]))
            else:
                if len(taken) > 1 and any(_contains_row(cell, delimiter) for cell in row):
                    row = 'opens a quotation that runs into the next rows'
                    unread.extendleft(reversed(taken[1:]))
        yield taken[0][0], row
        taken.clear()


def _describe_extra_cells(cells: list[str], names: list[str], delimiter: str) -> str:
    """Say what is wrong if a row has a value with no column, as after an unquoted delimiter."""
    remedy = f'Put a text that contains {delimiter!r} in quotes'
    if any(cells[len(names) :]):
        return f'has {len(cells)} fields, and the header {len(names)}. {remedy}.'
    if '' in names:  # Unnamed columns at the start are fine: pandas writes its index there.
        for column, (name, cell) in enumerate(zip(names, cells, strict=False)):
            if cell and not name and any(names[:column]):
                return f'has {cell[:40]!r} in a column with no name. {remedy}, or name the column.'
    return ''


def read_table(
    path: Path, is_header: _HeaderTest, example: str, on_fault: _FaultHandler = raise_fault
) -> Iterator[tuple[str, dict]]:
    """Yield `(where, row)` for each row of a delimited file, keyed by normalised column name.

    Args:
        path: A file delimited by commas, tabs, semicolons or bars.
        is_header: Says whether a list of names is the header. Lines above it are skipped.
        example: A header to suggest if none is found.
        on_fault: Is given the error about a row that cannot be parsed. If it returns, the row is
            skipped.
    """
    header_line, delimiter, names = _find_header(path, is_header, example)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f'{path} has two columns named {repeated[0]!r}. Rename or remove one.')
    lines = islice(enumerate(read_lines(path), 1), header_line, None)
    for number, row in _split_rows(lines, delimiter):
        where = f'{path}, line {number}'
        if isinstance(row, str):
            on_fault(InputError(f'{where} {row}. {_REQUOTE}'))
            continue
        cells = [cell.strip() for cell in row]
        if problem := _describe_extra_cells(cells, names, delimiter):
            on_fault(InputError(f'{where} {problem}'))
        elif any(cells) and not _repeats_header(cells, names):
            cells += [''] * (len(names) - len(cells))
            yield where, dict(zip(names, cells, strict=False))


def parse_text_list(text: str) -> list[str] | None:
    """Return the strings of a list as Python, NumPy or JSON prints it; None for other text."""
    if not _TEXT_LIST.fullmatch(text := text.strip()):
        return None
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError):
        # One by one, because NumPy prints no commas, and Python would join the strings.
        return [ast.literal_eval(item) for item in re.findall(_STRING, text)]
    return None
