"""Reads the lists of images and texts that inference and the analyses are asked to run on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlc_mm.datasets.annotations import fields, text_files
from vlc_mm.datasets.annotations.base import Record
from vlc_mm.datasets.annotations.coco import join_coco
from vlc_mm.datasets.annotations.fields import IMAGE_NAMES, expecting, get_field
from vlc_mm.datasets.images import image_path
from vlc_mm.errors import InputError

_TEXT_NAMES = ('text', 'question', 'phrase', 'expression', 'sentence', 'caption', 'query')
_SIDES = ('left', 'right')


def _is_header(names: list[str]) -> bool:
    return bool({*IMAGE_NAMES, *_SIDES} & set(names))


def _read_rows(path: Path, paired: bool) -> Iterator[tuple[str, dict]]:
    suffix = path.suffix.lower()
    if suffix in text_files.JSON_LINES:
        yield from text_files.read_json_lines(path)
    elif suffix == '.txt':
        for where, line in text_files.read_numbered_lines(path):
            yield where, {'image': line.strip().strip('\ufeff"')}
    elif suffix == '.json':
        if not isinstance(content := text_files.read_json(path), list):
            raise InputError(f'{path} is not a list. Give [{{"image": PATH, "text": TEXT}}, ...].')
        for where, entry in fields.number_entries(path, 'record', content):
            with expecting(where, '{"image": PATH, "text": TEXT}'):
                yield where, text_files.normalise_keys(entry)
    else:
        example = 'left,right,text' if paired else 'image,text'
        yield from text_files.read_table(path, _is_header, example)


def _get_image_names(row: dict, where: str, paired: bool) -> list[str]:
    if not paired:
        return [fields.check_image(get_field(row, IMAGE_NAMES, where), where)]
    if 'images' in row:
        return fields.check_image_pair(row['images'], where)
    sides = [get_field(row, (side, f'{side}_image'), where) for side in _SIDES]
    return fields.check_image_pair(sides, where)


def _get_text(row: dict, where: str) -> str:
    if row.keys().isdisjoint(_TEXT_NAMES):
        raise InputError(f'{where} has no "text". Add one, or give one text for all images.')
    return fields.check_text(get_field(row, _TEXT_NAMES, where), where)


def read_manifest(
    path: Path, root: str | Path | None = None, with_text: bool = True, paired: bool = False
) -> list[Record]:
    """Read a list of images to predict on, with or without a text for each.

    Args:
        path: A JSON Lines, JSON, CSV or TSV file, or a `.txt` file with a path on each line.
        root: The folder that image paths are relative to. The default is the manifest's.
        with_text: Whether each row must have a text. If not, the records' `text` is None.
        paired: Whether each row has two images, as `left` and `right` or as a list `images`.

    Returns:
        A record for each row, with full image paths, and with all its columns in `fields`.
    """
    folder = str(path.parent if root is None else root)
    records = []
    for where, row in _read_rows(path, paired):
        images = [image_path(folder, name) for name in _get_image_names(row, where, paired)]
        text: Any = _get_text(row, where) if with_text else None
        second_image = images[1] if paired else None
        records.append(Record(images[0], text, where, second_image=second_image, fields=row))
    if not records:
        raise InputError(f'{path} lists no images. Check that it is the right file.')
    return records


def _read_nocaps(path: Path, root: str) -> Iterator[Record]:
    for where, annotation, image in join_coco(path, text_files.read_json(path)):
        with expecting(where, "nocaps_val_4500_captions.json's `images` and `annotations`"):
            file = image_path(root, fields.check_image(image['file_name'], where))
            yield Record(file, fields.check_text(annotation['caption'], where), where, fields=image)


def read_captions_by_domain(path: Path, root: str | Path | None) -> list[Record]:
    """Read nocaps' file or a manifest, like `read_manifest`.

    Each record's `fields` hold only its `domain`, which is 'all' where the file names none.
    """
    if path.suffix.lower() == '.json' and {'images', 'image_id'} & text_files.sniff_json_keys(path):
        records = list(_read_nocaps(path, str(path.parent if root is None else root)))
    else:
        records = read_manifest(path, root)
    if not records:
        raise InputError(f'{path} holds no captions. Give nocaps_val_4500_captions.json.')
    for record in records:
        record.fields = {'domain': str(record.fields.get('domain') or '').strip() or 'all'}
    return records
