"""Statements about pairs of images: NLVR2's `train.json`, `dev.json` and `test1.json`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import check_image_pair, expecting, get_field, get_split
from vlc_mm.datasets.annotations.text_files import JSON_LINES, read_json_lines
from vlc_mm.errors import InputError

_LAYOUT = 'NLVR2\'s fields, or {"images": [LEFT, RIGHT], "sentence": TEXT, "label": true}'
_LABELS = {'true': 1, '1': 1, 'false': 0, '0': 0}
# Where the official archives unpack, and where people move them to.
_FOLDERS = ('images/{split}/{directory}', '{split}', 'images/{split}', '{split}/{directory}',
            'images', '')  # fmt: skip


def _name_official_images(row: dict, folder: str, where: str) -> list[str]:
    with expecting(where, _LAYOUT):
        split, group, pair, _ = row['identifier'].split('-')
    directory = str(row.get('directory', '')).removesuffix('.0')  # As a table's export writes it.
    folder = folder.format(split=split, directory=directory)
    return [os.path.join(folder, f'{split}-{group}-{pair}-img{side}.png') for side in (0, 1)]


def _find_image_folder(rows: list[tuple[str, dict]], root: str) -> str:
    """Return the first of `_FOLDERS` that holds an image of a sample of the rows."""
    sampled = [(where, row) for where, row in rows[:: len(rows) // 100 + 1] if 'images' not in row]
    for (where, row), folder in product(sampled, _FOLDERS):
        with suppress(InputError):  # Reading the row will say what is wrong.
            if os.path.isfile(os.path.join(root, _name_official_images(row, folder, where)[0])):
                return folder
    return _FOLDERS[0]


def _parse_row(row: dict, index: int, folder: str, where: str) -> Record:
    images = row['images'] if 'images' in row else _name_official_images(row, folder, where)
    left, right = check_image_pair(images, where)
    text = get_field(row, ('sentence', 'text'), where)
    fields: dict = dict(identifier=str(row.get('identifier', index)))
    if (label := row.get('label')) is not None:
        fields['gt_label'] = _LABELS.get(str(label).strip().lower())
        if fields['gt_label'] is None:
            raise InputError(f'{where}: the label is {label!r}. Give true or false.')
    return Record(left, text, where, get_split(row), second_image=right, fields=fields)


@FORMATS.register_module('nlvr2')
class Nlvr2(AnnotationFormat):
    """Statements that are true or false of a pair of images: NLVR2's official files, or your own.

    ```python
    dict(type='NLVRDataset', data_root='data/nlvr2', ann_file='train.json')
    ```

    The official `train.json`, `dev.json` and `test1.json` contain JSON Lines, despite their suffix.
    A line's `identifier`, such as `dev-850-0-0`, names its two images: `dev-850-0-img0.png` and
    `dev-850-0-img1.png`. They are looked for in these folders under `data_root`, where `SPLIT` is
    the start of the identifier and `DIRECTORY` is the line's `directory`:
    `images/SPLIT/DIRECTORY/`, `SPLIT/`, `images/SPLIT/`, `SPLIT/DIRECTORY/`, `images/`, and
    `data_root` itself.

    In a `.jsonl` file of your own, give the two paths, relative to `data_root`/`data_prefix`:

    ```json
    {"images": ["left.jpg", "right.jpg"], "sentence": "Both show a dog.", "label": true}
    ```

    The `label` is true, false, 1 or 0, and only a test set may leave it out. You can write `text`
    instead of `sentence`, and add a `split` or an `identifier`.
    """

    tasks = ('nlvr2',)
    priority = 20
    layout = 'NLVR2'

    def matches(self, file: AnnotationFile) -> bool:
        """Look for NLVR2's `left_url`, or for lines with `images` and a `label`."""
        is_users_file = file.suffix in JSON_LINES and {'images', 'label'} <= file.keys
        return is_users_file or 'left_url' in file.keys

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each statement, with a `gt_label` of 0 or 1 if it has a label."""
        rows = list(read_json_lines(file.path, file.source.refuse))
        folder = _find_image_folder(rows, file.source.image_root)
        for index, (where, row) in enumerate(rows):
            with file.source.refusing(where, _LAYOUT):
                yield _parse_row(row, index, folder, where)
