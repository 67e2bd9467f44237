"""Reads rows of an image, a text and its boxes, whichever kind of file holds them."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from vlc_mm.datasets.annotations import fields
from vlc_mm.datasets.annotations.base import AnnotationFile, AnnotationSource, Record
from vlc_mm.datasets.annotations.categories import Detections, is_crowd
from vlc_mm.datasets.annotations.coco import get_image_size
from vlc_mm.datasets.annotations.text_files import normalise_keys, parse_text_list, read_json_lines
from vlc_mm.errors import InputError

_EXPECTED_ROW = '{"image": PATH, "text": TEXT, "bbox": [x, y, width, height]}'
_PARALLEL_LISTS = (
    'row(s) have as many texts as boxes, and each text gets all the boxes; if they are pairs, '
    'write a row for each'
)
_MAX_PEEKED_ROWS = 100
_ROW_START = re.compile(r'[\s,\[]*\{')
_TEXT_NAMES = ('text', 'expression', 'phrase', 'sentence', 'caption', 'query')
# Hugging Face's copies of RefCOCO list an object's expressions under one of these.
_LIST_NAMES = ('sentences', 'captions', 'texts', 'expressions', 'answer')
_CATEGORY_NAMES = ('category', 'class', 'label', 'class_name', 'category_name', 'categories',
                   'labels', 'category_id')  # fmt: skip
# The first key that a row has gives its boxes. `box` and `boxes` are what `vlc-mm ground` writes.
_BOX_KEYS = {'bbox': 'xywh', 'bboxes': 'xywh', 'boxes': 'xyxy', 'box': 'xyxy'}
_BOX_COLUMNS = {
    ('x1', 'y1', 'x2', 'y2'): 'xyxy',
    ('x0', 'y0', 'x1', 'y1'): 'xyxy',
    ('xmin', 'ymin', 'xmax', 'ymax'): 'xyxy',
    ('x_min', 'y_min', 'x_max', 'y_max'): 'xyxy',
    ('left', 'top', 'right', 'bottom'): 'xyxy',
    ('bbox_x', 'bbox_y', 'bbox_width', 'bbox_height'): 'xywh',
    ('x', 'y', 'w', 'h'): 'xywh',
    ('x', 'y', 'width', 'height'): 'xywh',
    ('left', 'top', 'width', 'height'): 'xywh',
    ('cx', 'cy', 'w', 'h'): 'cxcywh',
    ('cx', 'cy', 'width', 'height'): 'cxcywh',
    ('x_center', 'y_center', 'width', 'height'): 'cxcywh',
}
_OTHER_KEYS = ('', 'split', 'found', 'phrases', 'segmentation', 'objects', 'raw_image_info',
               *fields.IMAGE_NAMES)  # fmt: skip
_SIZE_PREFIXES = ('image_', 'img_', '')


def names_boxes(keys: Collection[str]) -> bool:
    """Return whether any of a file's keys or columns hold boxes."""
    present = set(keys)
    has_columns = any(map(present.issuperset, _BOX_COLUMNS))
    return has_columns or not present.isdisjoint({*_BOX_KEYS, 'phrases'})


def has_boxes(row: dict) -> bool:
    """Return whether a row has boxes, in itself or among its `objects`."""
    objects = row.get('objects')
    first = objects[0] if isinstance(objects, list) and objects else objects
    return names_boxes(row) or objects == [] or (isinstance(first, dict) and names_boxes(first))


def peek_json_rows(file: AnnotationFile) -> Iterator[dict]:
    """Yield the first rows of a JSON list or of JSON Lines, as far as they are in its head."""
    head, end = file.head, 0
    for _ in range(_MAX_PEEKED_ROWS):
        if not (start := _ROW_START.match(head, end)):
            return
        try:
            row, end = json.JSONDecoder().raw_decode(head, start.end() - 1)
        except ValueError:
            if file.suffix == '.json':
                return
            end = f'{head}\n'.index('\n', start.end())  # Only this line is lost.
        else:
            yield normalise_keys(row)


def read_json_rows(file: AnnotationFile) -> Iterator[tuple[str, dict]]:
    """Yield `(where, object)` for each line of a JSON Lines file, and report the other lines."""
    return read_json_lines(file.path, lambda error: file.source.report(str(error)))


def _is_given(value: Any) -> bool:
    """Return False for a gap, which is null in JSON, blank in a table, and NaN from pandas."""
    return value is not None and value != '' and value == value


def _find_boxes(row: dict, where: str) -> tuple[list[fields.Box] | None, str]:
    """Return a row's boxes, or None if it states none, and the format that their key implies."""
    for key, box_format in _BOX_KEYS.items():
        if _is_given(value := row.get(key)):
            if isinstance(value, dict):
                return _find_boxes(normalise_keys(value), where)
            return fields.parse_boxes(value, where), box_format
    for names, box_format in _BOX_COLUMNS.items():
        if all(name in row for name in names) and any(_is_given(row[name]) for name in names):
            cells = [row[name] for name in names]
            fields.refuse_grouped_digits(cells, where)
            return [fields.parse_box(cells, where)], box_format
    return None, 'xywh'


def _measures_box(sides: dict, box: fields.Box) -> bool:
    """Return whether a `width` and a `height` are a box's, in any format, and not its image's."""
    x, y, third, fourth = box
    with suppress(TypeError, ValueError):
        width, height = fields.parse_number(sides['width']), fields.parse_number(sides['height'])
        sizes = (third, fourth), (third - x, fourth - y)
        return any(math.dist((width, height), size) < 0.01 for size in sizes)
    return False


def _find_size(row: dict, boxes: list[fields.Box] | None) -> tuple[int, int] | None:
    """Return the image's (height, width), if the row states it."""
    for prefix in _SIZE_PREFIXES:
        sides = {side: row.get(prefix + side) for side in ('height', 'width')}
        if not all(map(_is_given, sides.values())):
            continue
        if not prefix and boxes and _measures_box(sides, boxes[0]):
            return None
        return get_image_size(sides)
    return None


@lru_cache(256)
def _find_numbered_texts(keys: tuple[str, ...]) -> list[str]:
    """Return a row's further text columns, such as `text2` beside `text`."""
    name = next((name for name in _TEXT_NAMES if name in keys), None)
    return [key for key in keys if name and re.fullmatch(rf'{name}[_.]?\d+', key)]


@lru_cache(256)
def _list_unread(keys: tuple[str, ...], is_detection: bool) -> list[str]:
    """Return those of a row's or an object's keys that have no effect."""
    read = {*_OTHER_KEYS, *_find_numbered_texts(keys)}
    for sides in ({f'{prefix}width', f'{prefix}height'} for prefix in _SIZE_PREFIXES):
        read.update(sides if sides.issubset(keys) else ())
    texts = _CATEGORY_NAMES if is_detection else (*_TEXT_NAMES, *_LIST_NAMES)
    for choices in (zip(texts), (*zip(_BOX_KEYS), *_BOX_COLUMNS)):
        read.update(next(filter(set(keys).issuperset, choices), ()))
    read.update(('iscrowd', 'ignore') if is_detection else ())
    return [key for key in keys if key not in read]


def _note_unread(source: AnnotationSource, row: dict, is_detection: bool) -> None:
    source.note_unused_columns(_list_unread(tuple(row), is_detection))


def _find_texts(row: dict, where: str) -> list:
    lists = [row[name] for name in _LIST_NAMES if str(row.get(name)).startswith('[')]
    is_listed = lists and row.keys().isdisjoint(_TEXT_NAMES)
    texts = lists[0] if is_listed else fields.get_field(row, _TEXT_NAMES, where)
    if isinstance(texts, str):
        texts = parse_text_list(texts) or texts
    texts = (texts or [None]) if isinstance(texts, list) else [texts]
    texts = [*texts, *filter(_is_given, map(row.get, _find_numbered_texts(tuple(row))))]
    return [t.get('sent') or t.get('raw') if isinstance(t, dict) else t for t in texts]


def _parse_phrase(phrase: dict, text: str, where: str) -> tuple[list, str]:
    """Return a phrase's character span with each of its boxes, and the boxes' format.

    Without a `span`, its `text` is found in `text`. The span is checked later, as in every format.
    """
    boxes, box_format = _find_boxes(phrase, where)
    if not boxes:
        raise InputError(f'{where}: the phrase {phrase} has no box. Give it a "bbox".')
    if (span := phrase.get('span')) is None:
        parts = re.finditer(re.escape(phrase['text']), text)  # Such as "dog" in "dogs".
        spans = fields.find_phrase(phrase['text'], text) or [match.span() for match in parts]
        if len(spans) != 1:
            raise InputError(
                f'{where}: the phrase {phrase["text"]!r} occurs {len(spans)} times in the text. '
                'Give its "span": [start, end] in characters.'
            )
        span = spans[0]
    return [(span, box) for box in boxes], box_format


def _read_nested(row: dict, key: str) -> Any:
    """Return a list or an object, which a table's cell holds as JSON."""
    value = row.get(key) if _is_given(row.get(key)) else None
    return json.loads(value) if isinstance(value, str) else value


def _parse_expressions(photo: Record, row: dict, source: AnnotationSource) -> list[Record]:
    """Return a record for each text of a row. `photo` has the row's boxes."""
    where, records = photo.where, []
    mask = _read_nested(row, 'segmentation')
    if 'question_id' in row and isinstance(mask, list) and not all(type(p) is list for p in mask):
        mask = None  # lmms-lab's RefCOCO has one flat list, which cannot hold a mask's polygons.
    _note_unread(source, row, is_detection=False)
    if len(texts := _find_texts(row, where)) == len(photo.boxes or ()) > 1:
        source.count(_PARALLEL_LISTS, where)
    for text in texts:
        record = replace(photo, text=fields.check_text(text, where), segmentation=mask)
        parsed = [_parse_phrase(p, text, where) for p in _read_nested(row, 'phrases') or ()]
        record.phrases = [pair for pairs, _ in parsed for pair in pairs]
        formats = {f for _, f in parsed} | ({photo.box_format} if photo.boxes else set())
        if len(formats) > 1:
            raise InputError(f'{where} has both "bbox" and "box". Use one of them throughout.')
        if record.boxes is None and not record.phrases:
            raise InputError(
                f'{where} has no "bbox". Give it [x, y, width, height], or [] if the text refers '
                'to nothing in the image.'
            )
        records.append(replace(record, box_format=next(iter(formats), photo.box_format)))
    return records


def _list_objects(objects: dict | list) -> list[dict]:
    """Hugging Face stores `objects` as a list for each attribute, or as one entry for each."""
    if isinstance(objects, list):
        return objects
    columns = {key: column for key, column in objects.items() if isinstance(column, list)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _add_objects(photo: Record, objects: list[dict], detections: Detections) -> None:
    labels = []
    for entry in objects:
        boxes, photo.box_format = _find_boxes(entry, photo.where)
        label = next((entry[name] for name in _CATEGORY_NAMES if name in entry), None)
        if boxes is None:
            raise InputError(f'{photo.where} has no "bbox". Give it [x, y, width, height].')
        _note_unread(detections.source, entry, is_detection=True)
        labels += [(label, None, box, is_crowd(entry)) for box in boxes]
    detections.add(photo, labels)


def parse_rows(source: AnnotationSource, rows: Iterable[tuple[str, dict]]) -> Iterator[Record]:
    """Yield the records of `(where, row)` pairs, and report the faulty rows to `source`.

    A row has texts, or else the categories of a detection file: one, or several `objects`.
    """
    detections = Detections(source)
    for where, row in rows:
        with source.reporting(where, _EXPECTED_ROW):
            # In jxu124's RefCOCO, the row's own `file_name` has a suffix that the photo's lacks.
            if info := _read_nested(row, 'raw_image_info'):
                row = {'image': info['file_name'], **info, **row}
            image = fields.get_field(row, fields.IMAGE_NAMES, where)
            photo = Record(image, '', where, fields.get_split(row))
            photo.boxes, photo.box_format = _find_boxes(row, where)
            photo.size = _find_size(row, photo.boxes)
            if is_absent := fields.get_flag(row, 'found') is False:
                photo.boxes = []
            has_text = not row.keys().isdisjoint((*_TEXT_NAMES, *_LIST_NAMES))
            if photo.boxes is None and not row.get('phrases') and _is_given(row.get('objects')):
                _note_unread(source, row, is_detection=True)
                _add_objects(photo, _list_objects(_read_nested(row, 'objects')), detections)
            elif not has_text and not row.keys().isdisjoint(_CATEGORY_NAMES):
                is_list = any(isinstance(row.get(name), list) for name in _CATEGORY_NAMES)
                objects = _list_objects(row) if is_list else [row]
                _add_objects(photo, [] if is_absent else objects, detections)
            else:
                yield from _parse_expressions(photo, row, source)
    yield from detections.make_records()
