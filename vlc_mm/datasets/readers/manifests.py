"""What to predict on: a list of images, with or without a text for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlc_mm.datasets.images import image_path
from vlc_mm.datasets.readers.records import checked_image, checked_text, expecting
from vlc_mm.datasets.readers.text_files import (
    JSON_LINES,
    normal_name,
    numbered_lines,
    read_json,
    read_json_lines,
    read_table,
)
from vlc_mm.datasets.readers.user_files import IMAGE_NAMES, field
from vlc_mm.errors import InputError

MANIFEST_SUFFIXES = (*JSON_LINES, '.json', '.csv', '.tsv', '.txt')
_TEXT_NAMES = ('text', 'question', 'phrase', 'expression', 'sentence', 'caption', 'query')
_PAIR_NAMES = ('left', 'right')


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    images: tuple[str, ...]
    text: str | None
    fields: dict[str, Any]


def _is_header(names: list[str]) -> bool:
    return bool({*IMAGE_NAMES, *_PAIR_NAMES} & set(names))


def _records(path: Path, paired: bool) -> Iterator[tuple[str, dict]]:
    suffix = path.suffix.lower()
    if suffix in JSON_LINES:
        yield from read_json_lines(path)
    elif suffix == '.txt':
        for where, line in numbered_lines(path):
            yield where, {'image': line.strip().strip('\ufeff"')}
    elif suffix == '.json':
        if not isinstance(content := read_json(path), list):
            raise InputError(f'{path} is not a list. Give [{{"image": PATH, "text": TEXT}}, ...].')
        for index, entry in enumerate(content):
            with expecting(where := f'{path}, record {index}', '{"image": PATH, "text": TEXT}'):
                record = {normal_name(key): value for key, value in entry.items()}
            yield where, record
    else:
        yield from read_table(path, _is_header, 'left,right,text' if paired else 'image,text')


def _pair(record: dict, where: str) -> list:
    if 'images' not in record:
        return [field(record, (side, f'{side}_image'), where) for side in _PAIR_NAMES]
    if not isinstance(images := record['images'], list) or len(images) != 2:
        raise InputError(f'{where}: "images" is {images!r}. Give [LEFT, RIGHT].')
    return images


def read_manifest(
    path: Path, root: str | Path | None = None, with_text: bool = True, paired: bool = False
) -> list[Row]:
    """Image paths are relative to `root`, or else to the manifest."""
    folder, rows = str(path.parent if root is None else root), []
    for where, record in _records(path, paired):
        names = _pair(record, where) if paired else [field(record, IMAGE_NAMES, where)]
        images = tuple(image_path(folder, checked_image(name, where)) for name in names)
        if with_text and not record.keys() & set(_TEXT_NAMES):
            raise InputError(f'{where} has no "text". Add one, or give one text for all images.')
        text = checked_text(field(record, _TEXT_NAMES, where), where) if with_text else None
        rows.append(Row(where, images, text, record))
    if not rows:
        raise InputError(f'{path} lists no images. Check that it is the right file.')
    return rows
