"""Judge each saved prediction on its own, and pick the worst errors for the report's gallery."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from mmdet.evaluation.functional import bbox_overlaps

from vlc_mm.evaluation.instances import Instances, count_matches
from vlc_mm.evaluation.phrases import Phrase
from vlc_mm.evaluation.saved_run import SavedRun


class Verdict(NamedTuple):
    """How right one prediction is. Boxes are xyxy in the original image's pixels.

    Attributes:
        error: The kind of mistake, or None if there is none.
        summary: A few words on it, for a caption.
        quality: From 0 to 1: the IoU of one box, or the F1 of several.
        confidence: How sure the model was, or NaN. It orders errors of equal quality.
        gt_boxes: `(K, 4)`, the true boxes.
        pred_boxes: `(P, 4)`, the model's answer.
    """

    error: str | None
    summary: str
    quality: float
    confidence: float
    gt_boxes: np.ndarray
    pred_boxes: np.ndarray


def _format_iou(iou: float) -> str:
    return f'IoU {math.floor(iou * 1000) / 1000:.3f}'  # Rounded down, so that no error reads 0.500.


def _judge_box(run: SavedRun, row: int) -> Verdict:
    iou, score = float(run.box_iou[row]), float(run.confidence[row])
    summary = _format_iou(iou) + ('' if math.isnan(score) else f' · score {score:.2f}')
    error = None if iou >= 0.5 else 'wrong box'
    return Verdict(error, summary, iou, score, run.gt_boxes[row, None], run.pred_boxes[row, None])


def _judge_instances(text: Instances) -> Verdict:
    boxes, top_score = text.boxes[text.found], float(text.scores.max(initial=0))
    num_true, num_matches = len(text.gt_boxes), count_matches(boxes, text.gt_boxes)
    f1 = 2 * num_matches / (len(boxes) + num_true) if len(boxes) + num_true else 1
    error, summary = None, ''
    if f1 < 1 and not text.is_only_crowd:
        if not num_true:
            error, summary = 'false alarm', f'No target, but {len(boxes)} found'
        elif not len(boxes):
            error, summary = 'miss', f'None of {num_true} found'
        else:
            error = 'wrong boxes'
            summary = f'{num_matches} of {num_true} found, {len(boxes) - num_matches} wrong'
    summary += f' · top score {top_score:.2f}'
    return Verdict(error, summary, f1, abs(top_score - text.min_score), text.gt_boxes, boxes)


def _judge_phrases(text: str, phrases: Sequence[Phrase]) -> Verdict:
    """Judge a text by the phrase whose best box is the worst."""
    ious = [bbox_overlaps(each.boxes[:1], each.gt_boxes).max(initial=0) for each in phrases]
    iou, ((start, end), gt_boxes, boxes) = float(min(ious)), phrases[int(np.argmin(ious))]
    summary = f'“{text[start:end]}”: {_format_iou(iou)}'
    error = None if iou >= 0.5 else 'wrong phrase'
    return Verdict(error, summary, iou, math.nan, gt_boxes, boxes[:1])


def judge_predictions(run: SavedRun) -> list[Verdict]:
    """Judge each row by what the test scored: its one box, its instances, or else its phrases."""
    verdicts, is_single_box = [], run.is_single_box
    for row, (instances, phrases) in enumerate(zip(run.instances, run.phrases, strict=True)):
        if instances is not None and not is_single_box:
            verdicts.append(_judge_instances(instances))
        elif run.num_boxes[row] == 1:
            verdicts.append(_judge_box(run, row))
        else:
            verdicts.append(_judge_phrases(run.texts[row], phrases))
    return verdicts


def _take_turns(groups: Sequence[Hashable]) -> np.ndarray:
    """Order items so that every group's first comes before any group's second, and so on."""
    seen, turns = Counter[Hashable](), []
    for group in groups:
        seen[group] += 1
        turns.append(seen[group])
    return np.argsort(turns, kind='stable')


def find_worst_errors(run: SavedRun, verdicts: Sequence[Verdict], count: int) -> list[int]:
    """Return the rows of up to `count` errors, lowest quality first and then most confident.

    The kinds of error take turns, or false alarms would hide the rest. An image is chosen a second
    time only after every image with an error has been chosen once.
    """
    order = np.lexsort(([-v.confidence for v in verdicts], [v.quality for v in verdicts]))
    errors = [row for row in order.tolist() if verdicts[row].error]
    errors = [errors[index] for index in _take_turns([verdicts[row].error for row in errors])]
    chosen = _take_turns([run.image_paths[row] for row in errors])[:count]
    return [errors[index] for index in sorted(chosen)]
