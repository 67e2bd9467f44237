"""Flickr30k Entities' recall of the phrases in a caption, by MMDetection's `Flickr30kMetric`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.evaluation import Flickr30kMetric

from vlc_mm.evaluation.instances import suppress_output, to_array

RECALL_KS = (1, 5, 10)


class Phrase(NamedTuple):
    """One phrase of a text. Boxes are xyxy in pixels.

    Attributes:
        span: Where it starts and ends in the text, in characters.
        gt_boxes: `(K, 4)`, the objects that it names.
        boxes: `(P, 4)`, the model's candidates, best first.
    """

    span: tuple[int, int]
    gt_boxes: np.ndarray
    boxes: np.ndarray


def read_phrases(sample: Mapping[str, Any]) -> list[Phrase]:
    """Return the phrases of a predicted sample or a saved record, if it has candidates for them."""
    if not len(candidates := sample.get('pred_phrase_instances', ())):
        return []
    spans = [(int(start), int(end)) for start, end in sample['phrase_spans']]
    gt_boxes, phrases = to_array(sample['phrase_bboxes'], 4), []
    for span in dict.fromkeys(spans):  # A span repeats for each of its boxes.
        rows = [row for row, other in enumerate(spans) if other == span]
        phrases.append(Phrase(span, gt_boxes[rows], to_array(candidates[rows[0]], 5)[:, :4]))
    return phrases


def compute_phrase_recall(phrases: Sequence[Phrase]) -> dict[str, float]:
    """Compute `phrase_recall_K`: how often one of the K best boxes fits one of the true boxes."""
    if not phrases:
        return {}
    results = []
    for _, gt_boxes, boxes in phrases:  # To the metric, each is a caption with one phrase.
        predicted = dict(bboxes=torch.from_numpy(boxes), labels=torch.zeros(len(boxes)))
        results.append((predicted, gt_boxes, [0] * len(gt_boxes), ['']))
    with suppress_output():
        recalls = Flickr30kMetric(RECALL_KS, prefix='phrase').compute_metrics(results)
    return {f'phrase_recall_{k}': recalls[str(k)]['all'] for k in RECALL_KS}
