"""RefCOCO, RefCOCO+ and RefCOCOg as one data set, in whichever layout the user has."""

import logging
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.grounding import GroundingDataset
from vlc_mm.datasets.readers import Expression, read_expressions
from vlc_mm.datasets.readers.refs import read_refs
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
    """Any of the variants' splits, each scored under its own name.

    Args:
        splits: Names such as 'refcoco+_testA'. The default is the three training splits or, with
            `test_mode`, the eight held-out ones; of these, any that are absent are reported.
        exclude_held_out: Leave the val and test photos of every variant out of the training
            splits. False gives the paper's plain union.
    """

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
            found = (f for f in _IMAGE_FOLDERS if Path(data_root, f).expanduser().is_dir())
            kwargs['data_prefix'] = next(found, _IMAGE_FOLDERS[0])
        super().__init__(data_root=data_root, **kwargs)

    def expected_layout(self) -> str:
        return (
            f'the photos in {self.image_root}/ and, in {self.data_root}, either refcoco/, '
            'refcoco+/ and refcocog/ (each with instances.json and refs(unc).p, or refs(umd).p for '
            "refcocog), or MDETR's mdetr_annotations/finetune_refcoco_train.json and the like, "
            "or TransVG's unc/unc_train.pth and the like"
        )

    def _read(self, name: str, cached_refs: Any) -> list[Expression]:
        variant, split = name.split('_')
        split_by, transvg, _ = _VARIANTS[variant]
        root = Path(self.data_root)
        if (official := root / variant / f'refs({split_by}).p').is_file():
            return cached_refs(official).get(split, [])
        for path in (
            root / 'mdetr_annotations' / f'finetune_{name}.json',
            root / f'finetune_{name}.json',
            root / transvg / f'{transvg}_{split}.pth',
        ):
            if path.is_file():
                return read_expressions(path)
        return []

    def named_expressions(self) -> Iterable[tuple[str, Expression]]:
        cached_refs = cache(read_refs)
        wanted = self.splits or (HELD_OUT_SPLITS if self.test_mode else TRAIN_SPLITS)
        splits = {name: self._read(name, cached_refs) for name in wanted}
        absent = [name for name, expressions in splits.items() if not expressions]
        if absent and (self.splits or len(absent) == len(wanted)):
            raise self.missing(f'{self.data_root} has no {", ".join(absent)}')
        if absent:
            _warn(f'{self.data_root} has no {", ".join(absent)}; going on without.')
        training = [name for name in splits if name in TRAIN_SPLITS]
        if training and self.exclude_held_out:
            held_out = {name: self._read(name, cached_refs) for name in HELD_OUT_SPLITS}
            splits.update(_without_photos({name: splits[name] for name in training}, held_out))
        return ((name, e) for name, expressions in splits.items() for e in expressions)


def _warn(message: str) -> None:
    print_log(message, logger='current', level=logging.WARNING)


def _without_photos(
    training: dict[str, list[Expression]], held_out: dict[str, list[Expression]]
) -> dict[str, list[Expression]]:
    if absent := [name for name, expressions in held_out.items() if not expressions]:
        _warn(f'Absent, so their photos cannot be left out of training: {", ".join(absent)}.')
    photos = {Path(e.image).name for expressions in held_out.values() for e in expressions}
    kept: dict[str, list[Expression]] = {name: [] for name in training}
    dropped: list[Expression] = []
    for name, expressions in training.items():
        for expression in expressions:
            (dropped if Path(expression.image).name in photos else kept[name]).append(expression)
    print_log(
        f'Left out {len(dropped)} training expressions on {len({e.image for e in dropped})} photos '
        f'that are in a val or test split; {sum(map(len, kept.values()))} remain.',
        logger='current',
    )
    return kept
