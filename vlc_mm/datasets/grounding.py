"""The data set for visual grounding: referring expressions with their boxes."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.annotations.base import Record
from vlc_mm.datasets.annotations.fields import Box
from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.images import image_path, read_upright_size
from vlc_mm.datasets.transforms import refuse_unsafe_geometry
from vlc_mm.errors import InputError, UnreadableImageError

# COCO's own boxes overshoot by a pixel or so.
_MAX_OVERSHOOT_PIXELS = 2.0


def clip_box(box: Box, size: tuple[int, int], expression: Record) -> list[float]:
    """Clip a box that slightly overshoots its image.

    Args:
        box: (x1, y1, x2, y2) in pixels.
        size: The image's (height, width).
        expression: The record that the box belongs to, for error messages.

    Raises:
        InputError: If the box lies further outside, or seems to be in fractions of the image.
    """
    if max(box) <= 1 < min(size):
        raise InputError(
            f'{expression.where}: the box lies within one pixel, so it seems to be in fractions of '
            'the image. Give [x, y, width, height] in pixels.'
        )
    limits = [size[1], size[0]] * 2
    clipped = [min(max(value, 0.0), limit) for value, limit in zip(box, limits, strict=True)]
    overshoot = max(abs(a - b) for a, b in zip(box, clipped, strict=True))
    if overshoot > _MAX_OVERSHOOT_PIXELS or clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
        raise InputError(
            f'{expression.where}: the box from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, '
            f'{box[3]:g}) lies outside {expression.image}, which is {size[1]} x {size[0]}. '
            "Give [x, y, width, height] in that image's pixels."
        )
    return clipped


@DATASETS.register_module()
class GroundingDataset(FileDataset):
    """One annotation file: JSON Lines, `refs(*).p`, MDETR-style JSON or TransVG's `.pth`.

    A sample has `img_path`, `text`, `split`, `height`, `width`, and `gt_bboxes` of shape (1, 4),
    as float32 (x1, y1, x2, y2) in pixels. It may also have `phrase_spans` with `phrase_bboxes`,
    and a `segmentation`.

    Args:
        split: The split or splits to take from a file that holds several; see `FileDataset`.
        shuffle_text: Deal the expressions out at random: a control for how much the text matters.
    """

    task = 'grounding'

    def __init__(
        self,
        ann_file: str = '',
        split: str | Sequence[str] | None = None,
        shuffle_text: bool = False,
        **kwargs: Any,
    ) -> None:
        self.split = split
        self.shuffle_text = shuffle_text
        self._sizes: dict[str, tuple[int, int] | None] = {}
        super().__init__(ann_file, split=split, **kwargs)

    def read_expressions(self) -> Iterable[Record]:
        """Return the expressions. Each one's `split` is the name under which it is scored."""
        path = self.ann_file
        if not path:
            raise InputError(f'{type(self).__name__} has no ann_file. Set it in the config.')
        expressions, stem = self.select_split(self.read_annotations(path)), Path(path).stem
        return [replace(expression, split=expression.split or stem) for expression in expressions]

    def load_data_list(self) -> list[dict]:
        """Check the pipeline and the files, and return a sample for each expression."""
        refuse_unsafe_geometry(self.pipeline)
        self.require_files()
        samples = [self._make_sample(expression) for expression in self.read_expressions()]
        self._sizes = {}
        if not samples:
            source = self.ann_file or self.data_root
            raise InputError(f'{source} gives no expressions. Check the file and the split.')
        if not any('height' in sample for sample in samples):
            raise self.missing(f'No image can be read, from {samples[0]["img_path"]} on')
        if self.shuffle_text:
            texts = [sample['text'] for sample in samples]
            order = np.random.default_rng(0).permutation(len(samples))
            for sample, index in zip(samples, order, strict=True):
                sample.update(text=texts[index])
                sample.pop('phrase_spans', None)
                sample.pop('phrase_bboxes', None)
        return samples

    def _find_size(self, path: str, expression: Record) -> tuple[int, int] | None:
        """Return (height, width), or None for an unreadable image, which training will skip."""
        if path not in self._sizes:
            try:
                annotated_size = expression.size if os.path.isfile(path) else None
                self._sizes[path] = annotated_size or read_upright_size(path)
            except UnreadableImageError as error:
                if self.test_mode:
                    problem = f'{expression.where}: the image {path} {error.reason}'
                    raise self.missing(problem) from error
                self._sizes[path] = None
        return self._sizes[path]

    def _make_sample(self, expression: Record) -> dict:
        path = image_path(self.image_root, expression.image)
        size = self._find_size(path, expression)

        def to_array(boxes: list[Box]) -> np.ndarray:
            clipped = [clip_box(box, size, expression) if size else box for box in boxes]
            return np.array(clipped, dtype=np.float32)

        sample: dict[str, Any] = dict(img_path=path, text=expression.text, split=expression.split)
        if size:
            sample.update(height=size[0], width=size[1])
        if expression.box:
            sample['gt_bboxes'] = to_array([expression.box])
        elif self.test_mode:
            raise InputError(
                f'{expression.where}: there is no box for the whole expression to score against. '
                'Give the record a single box, or use this file for training only.'
            )
        if expression.phrases:
            sample['phrase_spans'] = [list(span) for span, _ in expression.phrases]
            sample['phrase_bboxes'] = to_array([box for _, box in expression.phrases])
        if expression.segmentation:
            sample['segmentation'] = expression.segmentation
        return sample
