"""Sentences that are true or false of two images."""

import os
from collections.abc import Iterator
from pathlib import Path

from mmpretrain.registry import DATASETS

from vlc_mm.datasets.images import image_path
from vlc_mm.datasets.readers.records import checked_image, checked_text, expecting
from vlc_mm.datasets.readers.text_files import read_json_lines
from vlc_mm.datasets.readers.user_files import field
from vlc_mm.datasets.records import RecordDataset
from vlc_mm.errors import InputError

_LAYOUT = 'NLVR2\'s fields, or {"images": [LEFT, RIGHT], "sentence": TEXT, "label": true}'
_LABELS = {'true': 1, '1': 1, 'false': 0, '0': 0}
# Where the official archives unpack, and where people move them to.
_FOLDERS = ('images/{split}/{directory}', '{split}', 'images/{split}', '{split}/{directory}',
            'images', '')  # fmt: skip


def _official_images(row: dict, folder: str) -> list[str]:
    split, group, pair, _ = row['identifier'].split('-')
    folder = folder.format(split=split, directory=row.get('directory', ''))
    return [os.path.join(folder, f'{split}-{group}-{pair}-img{side}.png') for side in (0, 1)]


@DATASETS.register_module()
class NLVRDataset(RecordDataset):
    """NLVR2's `train.json`, `dev.json` or `test1.json`, or JSON Lines of your own."""

    task = 'nlvr2'
    label_keys = ('gt_label',)

    def _folder(self, rows: list[tuple[str, dict]]) -> str:
        for where, row in rows[:: len(rows) // 100 + 1]:
            for folder in () if 'images' in row else _FOLDERS:
                with expecting(where, _LAYOUT):
                    left = _official_images(row, folder)[0]
                if os.path.isfile(image_path(self.image_root, left)):
                    return folder
        return _FOLDERS[0]

    def read_records(self) -> Iterator[dict]:
        rows = list(read_json_lines(Path(self.ann_file)))
        folder = self._folder(rows)
        for index, (where, row) in enumerate(rows):
            with expecting(where, _LAYOUT):
                images = row['images'] if 'images' in row else _official_images(row, folder)
            if not isinstance(images, list) or len(images) != 2:
                raise InputError(f'{where}: the images are {images!r}. Give [LEFT, RIGHT].')
            record: dict = dict(
                where=where,
                img_path=[image_path(self.image_root, checked_image(i, where)) for i in images],
                text=checked_text(field(row, ('sentence', 'text'), where), where),
                identifier=str(row.get('identifier', index)),
            )
            if (label := row.get('label')) is not None:
                if (truth := _LABELS.get(str(label).strip().lower())) is None:
                    raise InputError(f'{where}: the label is {label!r}. Give true or false.')
                record['gt_label'] = truth
            yield record
