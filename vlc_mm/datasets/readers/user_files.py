"""A user's own captions (CSV, TSV, JSON, JSON Lines) and expressions (JSON Lines)."""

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
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.datasets.readers.text_files import JSON_LINES, normal_name, read_json_lines, read_table
from vlc_mm.errors import InputError

# The first of each is the documented name, and wins over the others.
IMAGE_NAMES = ('image', 'img_path', 'image_path', 'file_name', 'filename', 'filepath', 'file_path',
          'image_name', 'image_file', 'img', 'file', 'path')  # fmt: skip
CAPTION_NAMES = ('caption', 'text', 'captions', 'sentence', 'description', 'comment', 'txt')
_EXPRESSION_NAMES = ('text', 'expression', 'phrase', 'sentence', 'caption', 'query')
_EXPRESSION_LAYOUT = '{"image": PATH, "text": TEXT, "bbox": [x, y, width, height]}'


def field(row: dict, names: tuple[str, ...], where: str) -> Any:
    present = [name for name in names if name in row]
    if not present:
        raise InputError(f'{where} has no "{names[0]}", only {[*row]}. Add it, or rename one.')
    if len(present) > 1 and present[0] != names[0]:
        raise InputError(f'{where} has both {present[:2]}. Rename the right one to "{names[0]}".')
    return row[present[0]]


def _is_header(names: list[str]) -> bool:
    return bool(set(names) & set(IMAGE_NAMES)) and bool(set(names) & set(CAPTION_NAMES))


def optional_facts(row: dict) -> dict[str, str]:
    return dict(url=str(row.get('url') or ''), split=str(row.get('split') or '').strip().lower())


def caption_pairs(source: AnnotationSource, where: str, row: dict) -> Iterator[Caption]:
    if 'annotator_id' in row and 'image_id' in row:
        source.layout, row = 'Localized Narratives', {**row, 'image': f'{row["image_id"]}.jpg'}
    try:
        image, texts = field(row, IMAGE_NAMES, where), field(row, CAPTION_NAMES, where)
    except InputError as error:
        source.report(str(error))
        return iter(())
    return source.pairs(where, image, texts, **optional_facts(row))


def read_caption_rows(source: AnnotationSource, path: Path) -> Iterator[Caption]:
    if path.suffix.lower() in JSON_LINES:
        source.layout, rows = 'JSON Lines', read_json_lines(path)
    else:
        source.layout, rows = 'table', read_table(path, _is_header, 'image,caption')
    for where, row in rows:
        yield from caption_pairs(source, where, row)


def read_caption_list(source: AnnotationSource, path: Path, content: list) -> Iterator[Caption]:
    """ALBEF's and BLIP's list of objects, or ViLT's list of [path, caption]."""
    source.layout = 'JSON list'
    for index, entry in enumerate(content):
        where = f'{path}, record {index}'
        with expecting(where, '{"image": PATH, "caption": TEXT} or [PATH, TEXT]'):
            if isinstance(entry, list):
                entry = dict(zip(('image', 'caption'), entry, strict=True))
            row = {normal_name(key): value for key, value in entry.items()}
        yield from caption_pairs(source, where, row)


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
            text = checked_text(field(row, _EXPRESSION_NAMES, where), where)
            phrases = [_phrase(phrase, text, where) for phrase in row.get('phrases') or ()]
            whole = row.get('bbox') is not None or not phrases
            expression = Expression(
                where,
                checked_image(field(row, IMAGE_NAMES, where), where),
                text,
                checked_box(row['bbox'], where) if whole else None,
                phrases,
                segmentation=checked_segmentation(row.get('segmentation'), where),
            )
        yield expression
