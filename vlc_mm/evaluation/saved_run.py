"""Reads the grounding predictions that `--out` saves, and measures each."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from mmdet.structures.bbox import bbox_overlaps

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.images import MAX_PIXELS
from vlc_mm.datasets.readers.text_files import read_json, text_lines
from vlc_mm.errors import InputError
from vlc_mm.evaluation.run_lengths import Runs

_REMEDY = "Give the file that a grounding model's test writes: tools/test.py ... --out FILE"
_FIELDS = ('pred_bboxes', 'gt_bboxes', 'text', 'img_path', 'ori_shape')
_FARTHEST_EDGE = 1e9
_NO_MASK = (math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class SavedRun:
    """Columns with a row for each expression. The masks' are NaN where it has none."""

    texts: list[str]
    splits: list[str]
    photos: list[str]
    affinities: list[Any]  # Unchecked, since only the few that are drawn matter.
    sizes: np.ndarray
    true_boxes: np.ndarray
    boxes: np.ndarray
    confidence: np.ndarray
    box_iou: np.ndarray
    mask_shared: np.ndarray
    mask_union: np.ndarray
    convexity: np.ndarray

    @property
    def hits(self) -> np.ndarray:
        return self.box_iou >= 0.5

    @property
    def mask_iou(self) -> np.ndarray:
        return self.mask_shared / np.maximum(self.mask_union, 1)


def _read_yaml(path: Path) -> Any:
    # MMEngine's loader would build any Python object that the file names.
    loader = getattr(yaml, 'CSafeLoader', yaml.SafeLoader)
    text = ''.join(text_lines(path))
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, 'problem_mark', None)
        where = f'{path}, line {mark.line + 1}' if mark else path
        problem = getattr(error, 'problem', None) or str(error).partition('\n')[0]
        raise InputError(f'{where} is not YAML of plain data ({problem}). {_REMEDY}') from error


_READERS: dict[str, Any] = {
    '.json': read_json,
    '.pkl': load_pickle,
    '.pickle': load_pickle,
    '.yaml': _read_yaml,
    '.yml': _read_yaml,
}


def _records(path: Path) -> list:
    if path.suffix.lower() not in _READERS:
        raise InputError(f'{path} is not a .json, .pkl or .yaml file. {_REMEDY}')
    records = _READERS[path.suffix.lower()](path)
    if isinstance(records, dict):
        raise InputError(f'{path} holds a mapping, such as scores, and no list. {_REMEDY}')
    if not isinstance(records, list) or not records:
        raise InputError(f'{path} holds no predictions. {_REMEDY}')
    return records


def _numbers(values: Any, name: str, count: int, nested: bool = False) -> list[float]:
    try:
        values = values[0] if nested else values
        numbers = [] if isinstance(values, str) else [float(value) for value in values]
    except (LookupError, TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) != count or not all(abs(number) < _FARTHEST_EDGE for number in numbers):
        raise ValueError(f'{name} does not hold {"a list of " * nested}{count} finite number(s)')
    return numbers


def _row(record: Any) -> tuple:
    if not isinstance(record, dict):
        raise ValueError('it is not a mapping')
    for name in _FIELDS:
        if record.get(name) is None:
            hint = ', so it seems to be of another task' if name == 'pred_bboxes' else ''
            raise ValueError(f'it has no {name}{hint}')
    for name in ('text', 'img_path'):
        if not isinstance(record[name], str):
            raise ValueError(f'{name} is not a string')
    height, width = map(int, _numbers(record['ori_shape'], 'ori_shape', 2))
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"ori_shape, {[height, width]}, is no photo's size")
    score, split = record.get('pred_score'), record.get('split')
    return (
        record['text'],
        '' if split is None else str(split),
        record['img_path'],
        record.get('pred_affinity'),
        (height, width),
        _numbers(record['gt_bboxes'], 'gt_bboxes', 4, nested=True),
        _numbers(record['pred_bboxes'], 'pred_bboxes', 4, nested=True),
        math.nan if score is None else _numbers(score, 'pred_score', 1)[0],
    )


class _MaskMeasurer:
    """An object's expressions follow each other, so its true mask is kept for the next."""

    def __init__(self) -> None:
        self._source: tuple = ()

    def __call__(self, record: dict, size: tuple[int, int]) -> tuple[float, float, float]:
        try:
            segmentation, predicted = record.get('segmentation'), record.get('pred_masks')
            if not segmentation or not predicted:
                return _NO_MASK
            if self._source != (segmentation, size):
                self._source, self._truth = (segmentation, size), Runs.of(segmentation, size)
                self._convexity = self._truth.convexity()
            mask = Runs.of(predicted[0], size)
        except (LookupError, TypeError, OverflowError) as error:
            raise ValueError("segmentation or pred_masks is not in COCO's form") from error
        shared = self._truth.shared_area(mask)
        return shared, self._truth.area + mask.area - shared, self._convexity


def read_saved_run(path: Path) -> SavedRun:
    rows, overlaps, measure = [], [], _MaskMeasurer()
    for index, record in enumerate(_records(path)):
        try:
            rows.append(row := _row(record))
            overlaps.append(measure(record, row[4]))
        except ValueError as error:
            raise InputError(f'{path}, record {index}: {error}. {_REMEDY}') from error
    texts, splits, photos, affinities, *numbers = map(list, zip(*rows, strict=True))
    sizes, true_boxes, boxes, confidence = map(np.array, numbers)
    # In single precision, as in the metric, so that an IoU at 0.5 falls on the same side.
    pair = (torch.from_numpy(each).float() for each in (boxes, true_boxes))
    box_iou = bbox_overlaps(*pair, is_aligned=True).numpy()
    measures = (sizes, true_boxes, boxes, confidence, box_iou, *np.array(overlaps, float).T)
    return SavedRun(texts, splits, photos, affinities, *measures)
