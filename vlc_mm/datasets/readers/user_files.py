"""A user's own captions (CSV, TSV, JSON Lines) and expressions (JSON Lines)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlc_mm.datasets.readers.records import (
    Box,
    Caption,
    Expression,
    Span,
    checked_box,
    checked_image,
    checked_segmentation,
    checked_span,
    checked_text,
    expecting,
)
from vlc_mm.datasets.readers.text_files import read_json_lines, read_table
from vlc_mm.errors import InputError

# The first of each is the documented name, and wins over the others.
_IMAGE = ('image', 'img_path', 'image_path', 'file_name', 'filename', 'filepath', 'file_path',
          'image_name', 'image_file', 'img', 'file', 'path')  # fmt: skip
_CAPTION = ('caption', 'text', 'captions', 'sentence', 'description', 'comment')
_EXPRESSION = ('text', 'expression', 'phrase', 'sentence', 'caption', 'query')
_EXPRESSION_LAYOUT = '{"image": PATH, "text": TEXT, "bbox": [x, y, width, height]}'


def _field(row: dict, names: tuple[str, ...], where: str) -> Any:
    present = [name for name in names if name in row]
    if not present:
        raise InputError(f'{where} has no "{names[0]}", only {[*row]}. Add it, or rename one.')
    if len(present) > 1 and present[0] != names[0]:
        raise InputError(f'{where} has both {present[:2]}. Rename the right one to "{names[0]}".')
    return row[present[0]]


def _is_header(names: list[str]) -> bool:
    return bool(set(names) & set(_IMAGE)) and bool(set(names) & set(_CAPTION))


def read_caption_rows(path: Path) -> Iterator[Caption]:
    if path.suffix.lower() in ('.jsonl', '.ndjson'):
        rows = read_json_lines(path)
    else:
        rows = read_table(path, _is_header, 'image,caption')
    for where, row in rows:
        image = checked_image(_field(row, _IMAGE, where), where)
        texts = _field(row, _CAPTION, where)
        for text in texts if isinstance(texts, list) and texts else [texts]:
            yield Caption(image, checked_text(text, where).strip())


def _phrase(phrase: dict, text: str, where: str) -> tuple[Span, Box]:
    if 'span' in phrase:
        span = phrase['span']
    elif text.count(phrase['text']) == 1:
        span = text.index(phrase['text']), text.index(phrase['text']) + len(phrase['text'])
    else:
        raise InputError(
            f'{where}: the phrase {phrase["text"]!r} occurs {text.count(phrase["text"])} times in '
            'the text. Give its "span": [start, end] in characters.'
        )
    return checked_span(span, text, where), checked_box(phrase['bbox'], where)


def read_expression_rows(path: Path) -> Iterator[Expression]:
    for where, row in read_json_lines(path):
        with expecting(where, _EXPRESSION_LAYOUT):
            text = checked_text(_field(row, _EXPRESSION, where), where)
            phrases = [_phrase(phrase, text, where) for phrase in row.get('phrases') or ()]
            whole = row.get('bbox') is not None or not phrases
            expression = Expression(
                where,
                checked_image(_field(row, _IMAGE, where), where),
                text,
                checked_box(row['bbox'], where) if whole else None,
                phrases,
                segmentation=checked_segmentation(row.get('segmentation'), where),
            )
        yield expression
