"""Referring expressions with their boxes."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.images import image_path, upright_size
from vlc_mm.datasets.readers import Expression, read_expressions
from vlc_mm.datasets.readers.records import Box
from vlc_mm.datasets.transforms import refuse_unsafe_geometry
from vlc_mm.errors import InputError, UnreadableImageError

# COCO's own boxes overshoot by a pixel or so.
_OVERSHOOT_PIXELS = 2.0


def box_inside(box: Box, size: tuple[int, int], expression: Expression) -> list[float]:
    if max(box) <= 1 < min(size):
        raise InputError(
            f'{expression.where}: the box lies within one pixel, so it seems to be in fractions of '
            'the image. Give [x, y, width, height] in pixels.'
        )
    limits = [size[1], size[0]] * 2
    clipped = [min(max(value, 0.0), limit) for value, limit in zip(box, limits, strict=True)]
    overshoot = max(abs(a - b) for a, b in zip(box, clipped, strict=True))
    if overshoot > _OVERSHOOT_PIXELS or clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
        raise InputError(
            f'{expression.where}: the box from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, '
            f'{box[3]:g}) lies outside {expression.image}, which is {size[1]} x {size[0]}. '
            "Give [x, y, width, height] in that image's pixels."
        )
    return clipped


@DATASETS.register_module()
class GroundingDataset(FileDataset):
    """One annotation file: JSON Lines, `refs(*).p`, MDETR-style JSON or TransVG's `.pth`.

    Args:
        split: The split to take from a `refs(*).p`. The other layouts have a file a split.
        shuffle_text: Deal the expressions out at random: a control for how much the text matters.
    """

    def __init__(
        self,
        ann_file: str = '',
        split: str | None = None,
        shuffle_text: bool = False,
        **kwargs: Any,
    ) -> None:
        self.split = split
        self.shuffle_text = shuffle_text
        self._sizes: dict[str, tuple[int, int] | None] = {}
        super().__init__(ann_file, **kwargs)

    def named_expressions(self) -> Iterable[tuple[str, Expression]]:
        """Each expression, with the name under which it is scored."""
        if not self.ann_file:
            raise InputError(f'{type(self).__name__} has no ann_file. Set it in the config.')
        name = self.split or Path(self.ann_file).stem
        return ((name, expression) for expression in read_expressions(self.ann_file, self.split))

    def load_data_list(self) -> list[dict]:
        refuse_unsafe_geometry(self.pipeline)
        self.require_files()
        records = [self._record(*named) for named in self.named_expressions()]
        self._sizes = {}
        if not records:
            source = self.ann_file or self.data_root
            raise InputError(f'{source} gives no expressions. Check the file and the split.')
        if not any('height' in record for record in records):
            raise self.missing(f'No image can be read, from {records[0]["img_path"]} on')
        if self.shuffle_text:
            texts = [record['text'] for record in records]
            order = np.random.default_rng(0).permutation(len(records))
            for record, index in zip(records, order, strict=True):
                record.update(text=texts[index])
                record.pop('phrase_spans', None)
                record.pop('phrase_bboxes', None)
        return records

    def _size(self, path: str, expression: Expression) -> tuple[int, int] | None:
        """None for an image that training will skip and list when it meets it."""
        if path not in self._sizes:
            try:
                stated = expression.size if os.path.isfile(path) else None
                self._sizes[path] = stated or upright_size(path)
            except UnreadableImageError as error:
                if self.test_mode:
                    what = f'{expression.where}: the image {path} {error.reason}'
                    raise self.missing(what) from error
                self._sizes[path] = None
        return self._sizes[path]

    def _record(self, split: str, expression: Expression) -> dict:
        path = image_path(self.image_root, expression.image)
        size = self._size(path, expression)

        def checked(boxes: list[Box]) -> np.ndarray:
            inside = [box_inside(box, size, expression) if size else box for box in boxes]
            return np.array(inside, dtype=np.float32)

        record: dict[str, Any] = dict(img_path=path, text=expression.text, split=split)
        if size:
            record.update(height=size[0], width=size[1])
        if expression.box:
            record['gt_bboxes'] = checked([expression.box])
        elif self.test_mode:
            raise InputError(
                f'{expression.where}: there is no box for the whole expression to score against. '
                'Give the record a single box, or use this file for training only.'
            )
        if expression.phrases:
            record['phrase_spans'] = [list(span) for span, _ in expression.phrases]
            record['phrase_bboxes'] = checked([box for _, box in expression.phrases])
        if expression.segmentation:
            record['segmentation'] = expression.segmentation
        return record
