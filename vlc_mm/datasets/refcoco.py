"""RefCOCO, RefCOCO+ and RefCOCOg as one dataset, in any of three layouts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from mmengine.logging import print_log
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.annotations.base import Record
from vlc_mm.datasets.grounding import GroundingDataset
from vlc_mm.errors import InputError

# Each variant's official split file, its name in TransVG, and its held-out splits.
_VARIANTS = {
    'refcoco': ('unc', 'unc', ('val', 'testA', 'testB')),
    'refcoco+': ('unc', 'unc+', ('val', 'testA', 'testB')),
    'refcocog': ('umd', 'gref_umd', ('val', 'test')),
}
TRAIN_SPLITS = tuple(f'{variant}_train' for variant in _VARIANTS)
HELD_OUT_SPLITS = tuple(f'{v}_{split}' for v, (*_, held) in _VARIANTS.items() for split in held)
_IMAGE_FOLDERS = ('train2014', 'images/train2014', 'images/mscoco/images/train2014')


@DATASETS.register_module()
class RefCOCOGrounding(GroundingDataset):
    """RefCOCO, RefCOCO+ and RefCOCOg as one dataset. Metrics are reported for each split.

    Put COCO's images in `train2014/`, `images/train2014/` or `images/mscoco/images/train2014/`
    under `data_root`. The annotations there may have any of these layouts:

    - **Official**, with masks: `refcoco/refs(unc).p`, `refcoco+/refs(unc).p` and
      `refcocog/refs(umd).p`, each beside its `instances.json`.
    - **MDETR**, with masks where the files have them: `finetune_refcoco_train.json`,
      `finetune_refcoco+_testA.json` and so on, in `mdetr_annotations/` or in `data_root` itself.
    - **TransVG**, without masks: `unc/unc_train.pth`, `unc+/unc+_testA.pth`,
      `gref_umd/gref_umd_val.pth` and so on.

    Splits are named `VARIANT_SPLIT`, such as `refcoco+_testA`. The variants `refcoco` and
    `refcoco+` have the splits `train`, `val`, `testA` and `testB`. The variant `refcocog` has
    `train`, `val` and `test`.

    Args:
        data_root: The folder that contains the annotations and the images.
        splits: One split or a list, such as 'refcoco+_testA'. Each named split must exist. The
            default is the three training splits, or the other eight with `test_mode`. A default
            split that is missing is skipped with a warning.
        exclude_held_out: Leave out of training every image that is in a validation or test split of
            any variant. One variant's training split can contain another variant's test images. If
            False, the training splits are combined without filtering, as in the paper.
        **kwargs: The other arguments of `GroundingDataset`, such as `pipeline` and `test_mode`. Set
            `format` to 'refs', 'mdetr' or 'transvg' to look for only that layout.
    """

    unused_arguments: ClassVar = {
        'split': 'The key is splits',
        'val_ratio': 'Choose among the official splits with splits',
        'ann_file': 'For a file of your own, use GroundingDataset, as vlc_siglip_grounding.py does',
        **dict.fromkeys(('negatives', 'min_area', 'label_map', 'merge_rows'), 'Remove it'),
    }

    def __init__(
        self,
        data_root: str,
        splits: str | Sequence[str] | None = None,
        exclude_held_out: bool = True,
        **kwargs: Any,
    ) -> None:
        self.splits = [splits] if isinstance(splits, str) else splits
        self.exclude_held_out = exclude_held_out
        for name in self.splits or ():
            if name not in TRAIN_SPLITS + HELD_OUT_SPLITS:
                known = ', '.join(TRAIN_SPLITS + HELD_OUT_SPLITS)
                raise InputError(f'There is no split {name!r}. Choose from {known}.')
        if not kwargs.get('data_prefix'):
            existing = (f for f in _IMAGE_FOLDERS if Path(data_root, f).expanduser().is_dir())
            kwargs['data_prefix'] = next(existing, _IMAGE_FOLDERS[0])
        super().__init__(data_root=data_root, **kwargs)

    def expected_layout(self) -> str:
        """Describe the three layouts."""
        return (
            f'the photos in {self.image_root}/ and, in {self.data_root}, either refcoco/, '
            'refcoco+/ and refcocog/ (each with instances.json and refs(unc).p, or refs(umd).p for '
            "refcocog), or MDETR's mdetr_annotations/finetune_refcoco_train.json and the like, "
            "or TransVG's unc/unc_train.pth and the like"
        )

    def _read_split(self, name: str, read_file: Callable[[Path], list[Record]]) -> list[Record]:
        """Return a split's expressions from the first layout that is there, or else none."""
        variant, split = name.split('_')
        split_by, transvg, _ = _VARIANTS[variant]
        for format, file in (
            ('refs', f'{variant}/refs({split_by}).p'),
            ('mdetr', f'mdetr_annotations/finetune_{name}.json'),
            ('mdetr', f'finetune_{name}.json'),
            ('transvg', f'{transvg}/{transvg}_{split}.pth'),
        ):
            if self.format in (None, format) and (path := Path(self.data_root, file)).is_file():
                return [replace(e, split=name) for e in read_file(path) if e.split in ('', split)]
        return []

    def read_expressions(self) -> list[Record]:
        """Return the expressions of the requested splits, less any held-out training photos."""
        read_file = cache(self.read_annotations)  # An official file holds several splits.
        wanted = self.splits or (HELD_OUT_SPLITS if self.test_mode else TRAIN_SPLITS)
        splits = {name: self._read_split(name, read_file) for name in wanted}
        absent = [name for name, expressions in splits.items() if not expressions]
        if absent and (self.splits or len(absent) == len(wanted)):
            raise self.missing(f'{self.data_root} has no {", ".join(absent)}')
        if absent:
            _warn(f'{self.data_root} has no {", ".join(absent)}; going on without.')
        expressions = [expression for split in splits.values() for expression in split]
        if self.exclude_held_out and splits.keys() & TRAIN_SPLITS:
            held_out = {name: self._read_split(name, read_file) for name in HELD_OUT_SPLITS}
            return _drop_held_out(expressions, held_out)
        return expressions


def _warn(message: str) -> None:
    print_log(message, logger='current', level=logging.WARNING)


def _drop_held_out(expressions: list[Record], held_out: dict[str, list[Record]]) -> list[Record]:
    """Remove the training expressions whose photo is in any of the `held_out` splits."""
    if absent := [name for name, split in held_out.items() if not split]:
        _warn(f'Absent, so their photos cannot be left out of training: {", ".join(absent)}.')
    photos = {Path(expression.image).name for split in held_out.values() for expression in split}
    kept: list[Record] = []
    dropped: list[Record] = []
    for expression in expressions:
        is_leaked = expression.split in TRAIN_SPLITS and Path(expression.image).name in photos
        (dropped if is_leaked else kept).append(expression)
    print_log(
        f'Left out {len(dropped)} training expressions on {len({e.image for e in dropped})} photos '
        f'that are in a val or test split; {sum(e.split in TRAIN_SPLITS for e in kept)} remain.',
        logger='current',
    )
    return kept
