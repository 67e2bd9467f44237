"""Zero-shot tests in which a few pairs compete.

A sample is one pair. It names its `group`, its `place` there, and the `subset` that it counts for.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from mmpretrain.registry import DATASETS

from vlc_mm.datasets.images import image_path
from vlc_mm.datasets.readers.records import checked_image, checked_text, expecting
from vlc_mm.datasets.readers.text_files import read_json, read_json_lines
from vlc_mm.datasets.records import RecordDataset
from vlc_mm.errors import InputError
from vlc_mm.text.tangrams import tangram_caption

_CONDITIONS = ('whole+black', 'part+black', 'whole+color', 'part+color')
_CHOICES = 10


def _png(root: str, name: str, where: str) -> str:
    name = checked_image(name, where)
    return image_path(root, name if name.endswith('.png') else f'{name}.png')


@DATASETS.register_module()
class KiloGramDataset(RecordDataset):
    """Ten-way games: which tangram does a text describe? The target has place 0.

    `data_root` holds `texts/` and `images/`, as KiloGram's `development/` does.

    Args:
        conditions: Any of 'whole+black', 'part+black', 'whole+color' and 'part+color'.
        context: 'controlled' or 'random', where `texts/` has such folders.
    """

    task = 'kilogram'

    def __init__(
        self,
        conditions: str | Sequence[str] = _CONDITIONS,
        context: str = 'controlled',
        **kwargs: Any,
    ) -> None:
        self.conditions = [conditions] if isinstance(conditions, str) else conditions
        if not set(self.conditions) <= set(_CONDITIONS):
            raise InputError(f'conditions is {conditions!r}. Choose among {_CONDITIONS}.')
        self.context = context
        super().__init__(**{**kwargs, 'test_mode': True})

    def expected_layout(self) -> str:
        return f'texts/[{self.context}/]CONDITION.json and images/COLOUR/ in {self.data_root}'

    def _file(self, condition: str) -> Path:
        for folder, suffix in product((self.context, ''), ('_caption.json', '.json')):
            if (path := Path(self.data_root, 'texts', folder, condition + suffix)).is_file():
                return path
        raise self.missing(f'There is no file of texts for {condition}')

    def read_records(self) -> Iterator[dict]:
        for condition in self.conditions:
            path = self._file(condition)
            folder = os.path.join(self.image_root, 'images', condition.partition('+')[2])
            with expecting(str(path), 'lists of "targets", "images" and "texts", of one length'):
                content = read_json(path)
                rows = [*zip(*(content[k] for k in ('targets', 'images', 'texts')), strict=True)]
            for start in range(0, len(rows), _CHOICES):
                where, game = f'{path}, row {start}', rows[start : start + _CHOICES]
                target, first, text = game[0]
                if [row[0] for row in game] != [target] * _CHOICES or first != target:
                    raise InputError(
                        f'{where} does not start a game of {_CHOICES} rows with its target first. '
                        "Use KiloGram's file as it was published."
                    )
                text = checked_text(text, where)
                shared = dict(where=where, subset=condition, group=f'{condition} {start}')
                shared.update(text=tangram_caption(text) if '#' in text else text)
                for place, (_, image, _) in enumerate(game):
                    yield dict(shared, place=place, img_path=_png(folder, image, where))


@DATASETS.register_module()
class WinogroundDataset(RecordDataset):
    """`examples.jsonl` and `images/`. Caption c with image i has place 2c + i."""

    task = 'winoground'

    def __init__(
        self, ann_file: str = 'examples.jsonl', data_prefix: str | dict = 'images', **kwargs: Any
    ) -> None:
        root = kwargs.pop('data_root', '')
        if not root:
            root, ann_file = os.path.split(ann_file)
        super().__init__(ann_file, root, data_prefix, **{**kwargs, 'test_mode': True})

    def read_records(self) -> Iterator[dict]:
        for group, (where, row) in enumerate(read_json_lines(Path(self.ann_file))):
            with expecting(where, '"caption_0", "caption_1", "image_0" and "image_1"'):
                texts = [checked_text(row[f'caption_{side}'], where) for side in (0, 1)]
                images = [_png(self.image_root, row[f'image_{side}'], where) for side in (0, 1)]
            shared = dict(where=where, group=group, subset=str(row.get('collapsed_tag') or ''))
            for place, (text, image) in enumerate(product(texts, images)):
                yield dict(shared, place=place, text=text, img_path=image)
