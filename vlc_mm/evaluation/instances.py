"""Scores for texts that refer to no object, one or several, and the choice of their threshold.

MMDetection's `gRefCOCOMetric` and pycocotools do the scoring. This module adapts our samples to
their inputs.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from mmdet.evaluation.functional import bbox_overlaps as compute_iou
from mmdet.evaluation.metrics import grefcoco_metric
from mmdet.structures.bbox import bbox_overlaps
from mmengine.logging import MMLogger
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

_MIN_OVERLAP = 0.5


@contextmanager
def suppress_output() -> Iterator[None]:
    """Hide what MMDetection's metrics and pycocotools print and log."""
    logger = MMLogger.get_current_instance()
    with mock.patch.object(logger, 'disabled', True), redirect_stdout(io.StringIO()):
        yield


def to_array(values: Any, *row_shape: int) -> np.ndarray:
    """Copy a list, an array or a tensor on any device to a float32 array `(N, *row_shape)`."""
    if isinstance(values, torch.Tensor):
        values = values.float().cpu().numpy()
    return np.array(values, dtype=np.float32).reshape(-1, *row_shape)


def measure_covered_area(boxes: np.ndarray) -> float:
    """Return the area of the union of xyxy boxes `(K, 4)`."""
    xs, ys = np.unique(boxes[:, 0::2]), np.unique(boxes[:, 1::2])
    covered = np.zeros((len(ys), len(xs)), dtype=bool)
    for x1, y1, x2, y2 in boxes:
        covered[slice(*ys.searchsorted([y1, y2])), slice(*xs.searchsorted([x1, x2]))] = True
    return float(np.diff(ys) @ covered[:-1, :-1] @ np.diff(xs))


@dataclass(frozen=True)
class Instances:
    """The true objects of one text, and the model's candidates. Boxes are xyxy in pixels.

    Attributes:
        gt_boxes: `(K, 4)`. K is 0 if the text refers to nothing.
        boxes: `(P, 4)`, all the candidates, best first.
        scores: `(P,)`, from 0 to 1.
        min_score: The model's threshold. A candidate is found if its score is at least this.
        photo: Equal for the texts that are about the same image.
        category: The name of the category, if the text comes from a detection file.
        crowd_boxes: `(M, 4)`, the category's crowd regions.
        coverage: The fraction of the image that a category's `gt_boxes` cover, and 1 otherwise.
    """

    gt_boxes: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    min_score: float
    photo: tuple[str, str]
    category: str | None
    crowd_boxes: np.ndarray
    coverage: float

    @classmethod
    def from_sample(cls, sample: Mapping[str, Any]) -> 'Instances':
        """Read a predicted sample, or a record that `vlc-mm test --out` saved."""
        gt_boxes, category = to_array(sample['gt_bboxes'], 4), sample.get('category')
        scores = to_array(sample['pred_instance_scores'])
        order = np.argsort(-scores, kind='stable')
        coverage = 1.0
        if category is not None and len(gt_boxes):
            coverage = measure_covered_area(gt_boxes) / float(np.prod(sample['ori_shape'][:2]))
        return cls(
            gt_boxes=gt_boxes,
            boxes=to_array(sample['pred_instance_bboxes'], 4)[order],
            scores=scores[order],
            min_score=float(sample['min_score']),
            photo=(str(sample.get('split', '')), sample.get('img_path', '')),
            category=category,
            crowd_boxes=to_array(sample.get('crowd_bboxes', ()), 4),
            coverage=coverage,
        )

    @property
    def found(self) -> np.ndarray:
        """Whether each candidate reaches the threshold, as `(P,)` booleans."""
        return self.scores >= np.float32(self.min_score)

    @property
    def is_only_crowd(self) -> bool:
        """Whether the category is there only as a crowd, so that no answer is right or wrong."""
        return len(self.crowd_boxes) > 0 and len(self.gt_boxes) == 0


def _compute_giou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first_boxes, second_boxes = torch.from_numpy(first).float(), torch.from_numpy(second).float()
    return bbox_overlaps(first_boxes, second_boxes, mode='giou').numpy()


# gRefCOCO's own evaluation matches boxes by generalised IoU and reads all of a text's objects.
# MMDetection 3.3 matches by IoU and reads only the first. Each protocol is (overlap, objects read).
PROTOCOLS = {'official': (_compute_giou, None), 'mmdet': (compute_iou, 1)}


class _Annotations:
    """Stands in for the COCO file of `gRefCOCOMetric`.

    The metric loads only an image's first annotation id, so here one id stands for all its boxes.
    """

    def __init__(self, gt_boxes: Sequence[np.ndarray]) -> None:
        self.gt_boxes = gt_boxes

    def getAnnIds(self, imgIds: int) -> list[int]:
        return [imgIds]

    def loadAnns(self, index: int) -> list[dict]:
        targets = [dict(category_id=1, bbox=_to_xywh(box)) for box in self.gt_boxes[index]]
        return targets or [dict(category_id=-1, bbox=[0, 0, 0, 0])]


def _to_xywh(box: np.ndarray) -> list[float]:
    x1, y1, x2, y2 = box.tolist()
    return [x1, y1, x2 - x1, y2 - y1]


def compute_f1(texts: Sequence[Instances], protocol: str = 'official') -> dict[str, float]:
    """Compute gRefCOCO's scores, with each text's own `min_score`.

    Returns:
        `f1`; `no_target_accuracy` if some text has no target; `target_accuracy` if some has one.
    """
    texts = [text for text in texts if not text.is_only_crowd]
    if not texts:
        return {}
    overlap, max_targets = PROTOCOLS[protocol]
    pairs = [(text.gt_boxes[:max_targets], text.boxes[text.found]) for text in texts]
    # The metric divides by zero unless it has both kinds of text, so a missing kind gets one
    # wrong answer, which adds nothing to the number of right ones.
    box, no_box = to_array([0, 0, 1, 1], 4), to_array([], 4)
    has_target = {len(text.gt_boxes) > 0 for text in texts}
    pairs += [(box, no_box)] * (True not in has_target) + [(no_box, box)] * (
        False not in has_target
    )
    annotations = _Annotations([gt_boxes for gt_boxes, _ in pairs])
    results = [
        dict(img_id=index, bboxes=torch.from_numpy(boxes), scores=torch.ones(len(boxes)))
        for index, (_, boxes) in enumerate(pairs)
    ]
    replaced = dict(COCO=lambda _: annotations, bbox_overlaps=overlap)
    with mock.patch.multiple(grefcoco_metric, **replaced), suppress_output():
        scores = grefcoco_metric.gRefCOCOMetric('', iou_thrs=_MIN_OVERLAP).compute_metrics(results)
    metrics = {'f1': round(scores['F1_score'] * len(pairs)) / len(texts)}
    if False in has_target:
        metrics['no_target_accuracy'] = scores['N_acc']
    if True in has_target:
        metrics['target_accuracy'] = scores['T_acc']
    return metrics


def count_matches(boxes: np.ndarray, gt_boxes: np.ndarray, protocol: str = 'official') -> int:
    """Pair boxes with true boxes as gRefCOCO does, greatest overlap first, and count the pairs."""
    if not len(boxes) or not len(gt_boxes):
        return 0
    overlaps, count = PROTOCOLS[protocol][0](boxes, gt_boxes), 0
    while overlaps.max() >= _MIN_OVERLAP:
        row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
        overlaps[row, :] = overlaps[:, column] = 0
        count += 1
    return count


def choose_min_score(texts: Sequence[Instances], protocol: str = 'official') -> float:
    """Return the threshold with the best `f1`: the middle of the widest of the best intervals."""
    # A text with K objects is right only while exactly its K best candidates are found, that is,
    # for thresholds above the next candidate's score and up to the K-th's.
    intervals = []
    for text in texts:
        gt_boxes = text.gt_boxes[: PROTOCOLS[protocol][1]]
        count = len(gt_boxes)
        if (
            not text.is_only_crowd
            and count_matches(text.boxes[:count], gt_boxes, protocol) == count
        ):
            bounds = [1, *text.scores, 0]
            intervals.append((bounds[count + 1], bounds[count]))
    lows, highs = np.sort(to_array(intervals, 2), axis=0).T
    edges = np.unique(to_array([0, 1, *lows, *highs]))
    num_right = lows.searchsorted(edges[1:]) - highs.searchsorted(edges[1:])
    best = np.lexsort((np.diff(edges), num_right))[-1]
    low, high = edges[best : best + 2]
    middle = (low + high) / np.float32(2)
    return float(middle if middle > low else high)


def compute_presence_auc(texts: Sequence[Instances], min_area: float = 0) -> dict[str, float]:
    """Compute the chance that a text with a target has a higher top score than one with none.

    Ties count half. A category whose boxes cover at most `min_area` of the image is left out.

    Returns:
        `presence_auc`, if there are texts of both kinds.
    """
    present, absent = [], []
    for text in texts:
        if len(text.gt_boxes) and text.coverage > min_area:
            present.append(text.scores.max(initial=0))
        elif not len(text.gt_boxes) and not text.is_only_crowd:
            absent.append(text.scores.max(initial=0))
    if not present or not absent:
        return {}
    ordered = np.sort(absent)
    num_below = (ordered.searchsorted(present, 'left') + ordered.searchsorted(present, 'right')) / 2
    return {'presence_auc': float(num_below.mean() / len(absent))}


def _index_annotations(annotations: list[dict], num_photos: int, num_categories: int) -> COCO:
    coco = COCO()
    coco.dataset = dict(
        images=[dict(id=index) for index in range(num_photos)],
        categories=[dict(id=index) for index in range(num_categories)],
        # The evaluation takes an id of 0 for "unmatched".
        annotations=[dict(each, id=number) for number, each in enumerate(annotations, 1)],
    )
    coco.createIndex()
    return coco


def compute_ap(texts: Sequence[Instances]) -> dict[str, float]:
    """Compute COCO's box AP from all the candidates of the texts that are categories.

    Returns:
        `ap`, over IoUs from 0.5 to 0.95, and `ap50`, if any of those texts has a target.
    """
    texts = [text for text in texts if text.category is not None]
    if not any(len(text.gt_boxes) for text in texts):
        return {}
    photos, categories = dict[tuple, int](), dict[str | None, int]()
    truths, detections = [], []
    for text in texts:
        shared = dict(
            image_id=photos.setdefault(text.photo, len(photos)),
            category_id=categories.setdefault(text.category, len(categories)),
            area=1,  # It only sorts objects into the size ranges, which are not reported.
        )
        truths += [dict(shared, bbox=_to_xywh(box), iscrowd=0) for box in text.gt_boxes]
        truths += [dict(shared, bbox=_to_xywh(box), iscrowd=1) for box in text.crowd_boxes]
        for box, score in zip(text.boxes, text.scores.tolist(), strict=True):
            detections.append(dict(shared, bbox=_to_xywh(box), score=score))
    with suppress_output():
        files = [_index_annotations(a, len(photos), len(categories)) for a in (truths, detections)]
        evaluation = COCOeval(*files, iouType='bbox')
        evaluation.params.areaRng = evaluation.params.areaRng[:1]  # All sizes.
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval['precision']  # By IoU first; -1 for a category with no object.
    return {
        name: float(values[values >= 0].mean())
        for name, values in dict(ap=precision, ap50=precision[0]).items()
    }
