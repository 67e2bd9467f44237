"""Datasets for zero-shot tests in which a few image-text pairs compete.

A sample is one pair. It names its `group` of competitors, its index there (`place`), and the
`subset` that the group is scored under. These datasets are always in `test_mode`.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

from mmpretrain.registry import DATASETS

from vlc_mm.datasets.records import RecordDataset
from vlc_mm.errors import InputError

_CONDITIONS = ('whole+black', 'part+black', 'whole+color', 'part+color')


@DATASETS.register_module()
class KiloGramDataset(RecordDataset):
    """KiloGram's zero-shot test: which of ten tangram images does a text describe?

    Each game pairs one text with ten images, and each pair is one sample. The ten samples have
    the same `group` value, and `place` is a sample's index in the group. The correct image is at
    index 0. The dataset is always in `test_mode`. The `kilogram` format describes the files.

    Args:
        conditions: One or more of 'whole+black', 'part+black', 'whole+color' and 'part+color'.
        context: 'controlled' or 'random'. It chooses a subfolder of `texts/`, if there is one.
        **kwargs: The other arguments of `FileDataset`. `data_root` must contain `texts/` and
            `images/`, as KiloGram's `development/` folder does.
    """

    task = 'kilogram'
    unused_arguments = dict.fromkeys(('ann_file', 'split', 'val_ratio'), 'Use conditions')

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
        """Describe KiloGram's folders."""
        return f'texts/[{self.context}/]CONDITION.json and images/COLOUR/ in {self.data_root}'

    def _find_file(self, condition: str) -> Path:
        for folder, suffix in product((self.context, ''), ('_caption.json', '.json')):
            if (path := Path(self.data_root, 'texts', folder, condition + suffix)).is_file():
                return path
        raise self.missing(f'There is no file of texts for {condition}')

    def read_records(self) -> Iterator[dict]:
        """Yield the pairs of each condition's file."""
        for condition in self.conditions:
            yield from map(self.to_dict, self.read_annotations(self._find_file(condition)))


@DATASETS.register_module()
class WinogroundDataset(RecordDataset):
    """Winoground's zero-shot test: match two captions with two images.

    Each example gives four samples, one for each image-caption pair. They have the same `group`
    value, and `place` is a sample's index in the group: `2 * c + i` for caption `c` and image `i`.
    The dataset is always in `test_mode`.

    Args:
        ann_file: The annotation file in the `winoground` format, relative to `data_root`.
        data_prefix: The image folder, relative to `data_root`.
        **kwargs: The other arguments of `FileDataset`, such as `data_root` and `pipeline`.
    """

    task = 'winoground'
    unused_arguments: ClassVar = {'val_ratio': 'Remove it: these examples are only scored'}

    def __init__(
        self, ann_file: str = 'examples.jsonl', data_prefix: str | dict = 'images', **kwargs: Any
    ) -> None:
        root = kwargs.pop('data_root', '')
        if not root:
            root, ann_file = os.path.split(ann_file)
        super().__init__(ann_file, root, data_prefix, **{**kwargs, 'test_mode': True})
