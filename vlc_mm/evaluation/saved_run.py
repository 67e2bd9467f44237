"""Load the grounding predictions that `vlc-mm test --out` saved, for `vlc-mm report`.

The file may have been edited or made by another tool, so every record is checked.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from mmdet.structures.bbox import bbox_overlaps

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.annotations.text_files import read_json, read_lines
from vlc_mm.datasets.images import MAX_PIXELS
from vlc_mm.errors import InputError
from vlc_mm.evaluation.masks import measure_convexity, measure_overlap, to_checked_rle

_REMEDY = "Give the file that a grounding model's test writes: tools/test.py ... --out FILE"
_MAX_MAGNITUDE = 1e9


@dataclass(frozen=True)
class SavedRun:
    """The predictions of one test, as columns with a row for each of N expressions.

    Attributes:
        texts: The expressions.
        splits: The name of each one's split, or ''.
        image_paths: Where each image was during the test.
        affinities: The saved heat maps. They are not checked, since only a few are ever drawn.
        image_sizes: `(N, 2)`, height and width.
        gt_boxes: `(N, 4)`, xyxy in the original image's pixels.
        pred_boxes: `(N, 4)`, likewise.
        confidence: `(N,)`, the model's score for its box, or NaN if none was saved.
        mask_intersection: `(N,)`, the pixels in both the predicted and the true mask. This and
            the next two are NaN for an expression that lacks either mask.
        mask_union: `(N,)`, the pixels in either mask.
        convexity: `(N,)`, the true mask's area over that of its convex hull, or NaN if empty.
        box_iou: `(N,)`, the IoU of the predicted and the true box.
    """

    texts: list[str]
    splits: list[str]
    image_paths: list[str]
    affinities: list[Any]
    image_sizes: np.ndarray
    gt_boxes: np.ndarray
    pred_boxes: np.ndarray
    confidence: np.ndarray
    mask_intersection: np.ndarray
    mask_union: np.ndarray
    convexity: np.ndarray
    box_iou: np.ndarray

    @property
    def hits(self) -> np.ndarray:
        """Whether each predicted box counts as correct, as `(N,)` booleans."""
        return self.box_iou >= 0.5

    @property
    def mask_iou(self) -> np.ndarray:
        """The IoU of each predicted mask, `(N,)`, or NaN where a mask is missing."""
        return self.mask_intersection / np.maximum(self.mask_union, 1)


def _read_yaml(path: Path) -> Any:
    # MMEngine's loader would build any Python object that the file names.
    text = ''.join(read_lines(path))
    try:
        return yaml.load(text, getattr(yaml, 'CSafeLoader', yaml.SafeLoader))
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, 'problem_mark', None)
        where = f'{path}, line {mark.line + 1}' if mark else path
        problem = getattr(error, 'problem', None) or str(error).partition('\n')[0]
        raise InputError(f'{where} is not YAML of plain data ({problem}). {_REMEDY}') from error


def _read_records(path: Path) -> list:
    readers: dict[str, Any] = {'.json': read_json, '.yaml': _read_yaml, '.yml': _read_yaml}
    readers |= {'.pkl': load_pickle, '.pickle': load_pickle}
    if path.suffix.lower() not in readers:
        raise InputError(f'{path} is not a .json, .pkl or .yaml file. {_REMEDY}')
    records = readers[path.suffix.lower()](path)
    if isinstance(records, dict):
        raise InputError(f'{path} holds a mapping, such as scores, instead of a list. {_REMEDY}')
    if not isinstance(records, list) or not records:
        raise InputError(f'{path} holds no predictions. {_REMEDY}')
    return records


def _parse_numbers(record: dict, name: str, count: int, nested: bool = False) -> list[float]:
    """Return the `count` finite numbers in a field or, if `nested`, in its first item."""
    try:
        values = record[name][0] if nested else record[name]
        numbers = [] if isinstance(values, str) else [float(value) for value in values]
    except (LookupError, TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) != count or not all(abs(number) < _MAX_MAGNITUDE for number in numbers):
        expected = f'a list of boxes of {count}' if nested else count
        raise ValueError(f'{name} does not hold {expected} finite number(s)')
    return numbers


def _measure_masks(record: dict, size: tuple[int, int], cache: dict) -> tuple[float, float, float]:
    """Return the intersection and union of a record's masks, and the true mask's convexity.

    An object's expressions follow each other, so `cache` keeps its true mask between calls.
    """
    segmentation, pred_masks = record.get('segmentation'), record.get('pred_masks')
    try:
        if not segmentation or not pred_masks:
            return math.nan, math.nan, math.nan
        if cache.get('key') != (segmentation, size):
            rle = to_checked_rle(segmentation, size)
            cache.update(key=(segmentation, size), rle=rle, convexity=measure_convexity(rle))
        intersection, union = measure_overlap(cache['rle'], to_checked_rle(pred_masks[0], size))
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError("segmentation or pred_masks is not in COCO's form") from error
    return intersection, union, cache['convexity']


def _parse_record(record: Any, mask_cache: dict) -> dict[str, Any]:
    """Return a record's value for each column of `SavedRun` but `box_iou`, or raise ValueError."""
    if not isinstance(record, dict):
        raise ValueError('it is not a mapping')
    if record.get('pred_bboxes') is None:
        raise ValueError('it has no pred_bboxes, so it seems to be from another task')
    for name in ('text', 'img_path'):
        if not isinstance(record.get(name), str):
            raise ValueError(f'{name} is not a string, or is missing')
    height, width = map(int, _parse_numbers(record, 'ori_shape', 2))
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f'ori_shape, {[height, width]}, is not a valid image size')
    has_score = record.get('pred_score') is not None
    intersection, union, convexity = _measure_masks(record, (height, width), mask_cache)
    return dict(
        texts=record['text'],
        splits='' if record.get('split') is None else str(record['split']),
        image_paths=record['img_path'],
        affinities=record.get('pred_affinity'),
        image_sizes=(height, width),
        gt_boxes=_parse_numbers(record, 'gt_bboxes', 4, nested=True),
        pred_boxes=_parse_numbers(record, 'pred_bboxes', 4, nested=True),
        confidence=_parse_numbers(record, 'pred_score', 1)[0] if has_score else math.nan,
        mask_intersection=intersection,
        mask_union=union,
        convexity=convexity,
    )


def read_saved_run(path: Path) -> SavedRun:
    """Load a .json, .pkl or .yaml file of grounding predictions, and measure each prediction.

    Raises:
        InputError: If the file, or a record in it, is not what a grounding test saves.
    """
    rows, mask_cache = [], dict[str, Any]()
    for index, record in enumerate(_read_records(path)):
        try:
            rows.append(_parse_record(record, mask_cache))
        except ValueError as error:
            raise InputError(f'{path}, record {index}: {error}. {_REMEDY}') from error
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    for name in columns.keys() - {'texts', 'splits', 'image_paths', 'affinities'}:
        columns[name] = np.array(columns[name])
    # In float32, as in the metric, so that an IoU at 0.5 falls on the same side of the threshold.
    boxes = [torch.from_numpy(columns[name]).float() for name in ('pred_boxes', 'gt_boxes')]
    return SavedRun(**columns, box_iou=bbox_overlaps(*boxes, is_aligned=True).numpy())
