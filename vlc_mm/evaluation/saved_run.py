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
from vlc_mm.evaluation.instances import Instances
from vlc_mm.evaluation.masks import measure_convexity, measure_overlap, to_checked_rle
from vlc_mm.evaluation.phrases import Phrase, read_phrases

_REMEDY = "Give the file that a grounding model's test writes: tools/test.py ... --out FILE"
_MAX_MAGNITUDE = 1e9
_LIST_COLUMNS = {'texts', 'splits', 'image_paths', 'affinities', 'instances', 'phrases'}


@dataclass(frozen=True)
class SavedRun:
    """The predictions of one test, as columns with a row for each of N expressions.

    Attributes:
        texts: The expressions.
        splits: The name of each one's split, or ''.
        image_paths: Where each image was during the test.
        affinities: The saved heat maps. They are not checked, since only a few are ever drawn.
        instances: Each one's objects and candidates, or None if either was not saved.
        phrases: Each one's phrases, with their objects and candidates.
        image_sizes: `(N, 2)`, height and width.
        num_boxes: `(N,)`, the number of true boxes, or -1 if only the phrases have boxes.
        gt_boxes: `(N, 4)`, xyxy in the original image's pixels, or NaN unless there is exactly one.
        pred_boxes: `(N, 4)`, the model's one box, likewise in pixels.
        confidence: `(N,)`, the model's score for its box, or NaN if none was saved.
        mask_intersection: `(N,)`, the pixels in both the predicted and the true mask. This and
            the next two are NaN for an expression that lacks either mask.
        mask_union: `(N,)`, the pixels in either mask.
        convexity: `(N,)`, the true mask's area over that of its convex hull, or NaN if empty.
        box_iou: `(N,)`, the IoU of the predicted and the true box, or NaN like `gt_boxes`.
    """

    texts: list[str]
    splits: list[str]
    image_paths: list[str]
    affinities: list[Any]
    instances: list[Instances | None]
    phrases: list[list[Phrase]]
    image_sizes: np.ndarray
    num_boxes: np.ndarray
    gt_boxes: np.ndarray
    pred_boxes: np.ndarray
    confidence: np.ndarray
    mask_intersection: np.ndarray
    mask_union: np.ndarray
    convexity: np.ndarray
    box_iou: np.ndarray

    @property
    def is_single_box(self) -> bool:
        """Whether every expression has exactly one true box."""
        return bool((self.num_boxes == 1).all())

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


def _parse_numbers(values: Any, name: str, *shape: int) -> np.ndarray:
    """Return the finite numbers of the field `name` in a `shape`, where -1 allows any length."""
    try:
        numbers = np.array(values, dtype=float)
        if numbers.shape == (0,) and shape[0] == -1:
            return numbers.reshape(0, *shape[1:])
        fits = all(wanted in (-1, size) for wanted, size in zip(shape, numbers.shape, strict=True))
        if fits and (np.abs(numbers) < _MAX_MAGNITUDE).all():
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    sizes = ' x '.join('N' if size == -1 else str(size) for size in shape)
    raise ValueError(f'{name} does not hold {sizes} finite number(s)')


def _parse_field(record: dict, name: str, *shape: int) -> np.ndarray:
    return _parse_numbers(record.get(name), name, *shape)


def _parse_instances(record: dict) -> Instances | None:
    if 'gt_bboxes' not in record or 'pred_instance_bboxes' not in record:
        return None
    boxes = _parse_field(record, 'pred_instance_bboxes', -1, 4)
    _parse_field(record, 'pred_instance_scores', len(boxes))
    _parse_numbers([record.get('min_score')], 'min_score', 1)
    _parse_numbers(record.get('crowd_bboxes', []), 'crowd_bboxes', -1, 4)
    if not isinstance(record.get('category'), str | None):
        raise ValueError('category is not a string')
    return Instances.from_sample(record)


def _parse_phrases(record: dict) -> list[Phrase]:
    if 'pred_phrase_instances' not in record:
        return []
    count = len(_parse_field(record, 'phrase_spans', -1, 2))
    _parse_field(record, 'phrase_bboxes', count, 4)
    candidates = record['pred_phrase_instances']
    if not isinstance(candidates, list) or len(candidates) != count:
        raise ValueError('pred_phrase_instances does not hold a list for each of phrase_spans')
    for each in candidates:
        _parse_numbers(each, 'pred_phrase_instances', -1, 5)
    return read_phrases(record)


def _parse_boxes(record: dict) -> dict[str, Any]:
    """Return a record's value for the columns of `SavedRun` that hold boxes."""
    phrases = _parse_phrases(record)
    is_phrases_only = bool(phrases) and 'gt_bboxes' not in record
    gt_boxes = np.empty((0, 4)) if is_phrases_only else _parse_field(record, 'gt_bboxes', -1, 4)
    instances = _parse_instances(record)
    if len(gt_boxes) != 1 and instances is None and not is_phrases_only:
        raise ValueError('gt_bboxes does not hold one box, and there is no pred_instance_bboxes')
    if not len(pred_boxes := _parse_field(record, 'pred_bboxes', -1, 4)):
        raise ValueError('pred_bboxes does not hold a box')
    return dict(
        instances=instances,
        phrases=phrases,
        num_boxes=-1 if is_phrases_only else len(gt_boxes),
        gt_boxes=gt_boxes[0] if len(gt_boxes) == 1 else np.full(4, np.nan),
        pred_boxes=pred_boxes[0],
    )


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
    height, width = map(int, _parse_field(record, 'ori_shape', 2))
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f'ori_shape, {[height, width]}, is not a valid image size')
    has_score = record.get('pred_score') is not None
    boxes = _parse_boxes(record)
    masks = record if boxes['num_boxes'] > 0 else {}  # A text with no target has no mask to score.
    intersection, union, convexity = _measure_masks(masks, (height, width), mask_cache)
    return dict(
        texts=record['text'],
        splits='' if record.get('split') is None else str(record['split']),
        image_paths=record['img_path'],
        affinities=record.get('pred_affinity'),
        image_sizes=(height, width),
        **boxes,
        confidence=_parse_field(record, 'pred_score', 1)[0] if has_score else math.nan,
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
    for name in columns.keys() - _LIST_COLUMNS:
        columns[name] = np.array(columns[name])
    # In float32, as in the metric, so that an IoU at 0.5 falls on the same side of the threshold.
    boxes = [torch.from_numpy(columns[name]).float() for name in ('pred_boxes', 'gt_boxes')]
    return SavedRun(**columns, box_iou=bbox_overlaps(*boxes, is_aligned=True).numpy())
