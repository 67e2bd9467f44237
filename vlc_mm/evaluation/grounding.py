"""The metric of visual grounding, for texts with no target, one or several, and for phrases.

MMDetection's metrics and pycocotools do the scoring, so that the numbers compare with those of
other models. This module adapts our samples to the metrics for one box and for masks.
"""

import json
import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from mmdet.evaluation import RefExpMetric, RefSegMetric
from mmdet.structures.mask import BitmapMasks
from mmengine.logging import MessageHub, MMLogger, print_log
from mmpretrain.registry import METRICS

from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.instances import (
    PROTOCOLS,
    Instances,
    choose_min_score,
    compute_ap,
    compute_f1,
    compute_presence_auc,
    suppress_output,
)
from vlc_mm.evaluation.masks import decode_segmentation
from vlc_mm.evaluation.phrases import compute_phrase_recall, read_phrases

_SINGLE_BOX_NAMES = ('box_accuracy', 'mask_ciou', 'mask_miou')


def _compute_box_accuracy(results: list[dict]) -> float:
    # RefExpMetric reads the labels from an MDETR-style file, which has one image entry for each
    # expression and must name a data set that the metric knows.
    images, annotations, predictions = [], [], []
    for index, result in enumerate(results):
        x1, y1, x2, y2 = result['gt_box']
        images.append(dict(id=index, dataset_name='refcoco'))
        annotations.append(dict(id=index, image_id=index, bbox=[x1, y1, x2 - x1, y2 - y1]))
        predictions.append(dict(img_id=index, bboxes=np.array([result['pred_box']])))
    with TemporaryDirectory() as folder, suppress_output():
        file = Path(folder, 'expressions.json')
        file.write_text(json.dumps(dict(images=images, annotations=annotations)))
        metric = RefExpMetric(str(file), topk=(1,))
        return float(metric.compute_metrics(predictions)['refcoco_precision@1'])


def _format_cell(scores: dict[str, float], name: str) -> str:
    return f'{scores[name]:.4f}' if name in scores else '-'


def _format_single_box_table(counts: dict[str, int], scores: dict[str, dict]) -> str:
    """Format a row for each split."""
    rows = [['split', 'expressions', *_SINGLE_BOX_NAMES]]
    for split, count in counts.items():
        rows.append([split, str(count), *(_format_cell(scores[split], n) for n in rows[0][2:])])
    return ''.join(f'\n{row[0]:<16}' + ''.join(f'{cell:>14}' for cell in row[1:]) for row in rows)


def _format_long_table(counts: dict[str, int], scores: dict[str, dict], names: list[str]) -> str:
    """Format a column for each split, since all the scores would not fit in a line."""
    rows = [['split', *counts], ['texts', *map(str, counts.values())]]
    rows += [[name, *(_format_cell(scores[split], name) for split in counts)] for name in names]
    widths = [max(8, len(split)) + 2 for split in counts]
    return ''.join(f'\n{name:<18}' + ''.join(map(str.rjust, row, widths)) for name, *row in rows)


def _warn_of_gaps(results: list[dict], is_single_box: bool) -> None:
    """Say if a score covers only some of the texts that it is meant for."""
    messages = []
    labelled = [result for result in results if result['num_boxes'] is not None]
    num_masks = sum('overlap' in result for result in results)
    if 0 < num_masks < (total := sum(result['num_boxes'] > 0 for result in labelled)):
        messages.append(f'Mask scores cover the {num_masks} of {total} expressions with a mask.')
    if not is_single_box and (count := sum('instances' not in result for result in labelled)):
        messages.append(
            f'f1 and the scores beside it leave out {count} of {len(labelled)} texts, for which '
            'the model gave no pred_instance_bboxes.'
        )
    for message in messages:
        print_log(message, logger='current', level=logging.WARNING)


@METRICS.register_module()
class GroundingMetric(GatheredMetric):
    """Scores the predicted boxes of each text, and its mask if the dataset has masks.

    All metrics are fractions. A metric is reported only if the dataset has texts that it applies
    to. With several splits, each split also gets its own metrics, such as
    `refcoco_val/box_accuracy`. The names without a prefix cover all splits together.

    - `box_accuracy`: Among texts with one object, the fraction whose predicted box has an IoU of at
      least 0.5. MMDetection's `RefExpMetric` computes this metric. The paper differs slightly, and
      requires an IoU above 0.5.
    - `mask_ciou`, `mask_miou`: The total intersection of the masks divided by their total union,
      and the mean IoU of the masks. MMDetection's `RefSegMetric` computes them. All objects of a
      text form one mask, texts with no object are left out, and the score threshold (`min_score`)
      is not used. These metrics therefore differ from the cIoU and gIoU of gRefCOCO's segmentation
      task.
    - `ap`, `ap50`: COCO's box average precision (AP) from pycocotools, for object detection
      annotations, where each category name is a text. Boxes on `iscrowd` regions are ignored. By
      default, a test also queries each image with every category that is absent from it. Querying
      fewer, with the dataset's `negatives` argument, inflates the AP.

    These metrics are added unless every text has exactly one object:

    - `f1`: The fraction of texts for which the model finds every object and no other box. This is
      gRefCOCO's Pr@(F1=1).
    - `no_target_accuracy`: Among texts with no object, the fraction for which the model finds no
      box. This is gRefCOCO's N-acc.
    - `target_accuracy`: Among texts with an object, the fraction for which the model finds any box,
      right or wrong. This is gRefCOCO's T-acc.
    - `min_score`: The threshold for the three metrics above.
    - `presence_auc`: The probability that a text with an object has a higher top score than a text
      with no object. Ties count as one half.
    - `phrase_recall_1`, `phrase_recall_5`, `phrase_recall_10`: The fraction of phrases for which
      one of the K best boxes has an IoU of at least 0.5 with any true box. This is the any-box
      protocol of Flickr30k Entities. For the merged-box protocol, set `ann_file` to MDETR's
      `mergedGT` file. A phrase that starts after the model's maximum text length gets an affinity
      map of zeros, and is still scored.

    If a category appears in an image only as an `iscrowd` region, that image-category pair counts
    only toward AP.

    Validation chooses the threshold with the best `f1` over all splits, so its `f1` is slightly
    optimistic. A test uses the model's threshold, or 0.5 if the model has none. With object
    detection annotations, most texts have no object, which favors a threshold so high that almost
    nothing is found. To avoid that, give the validation set only a few `negatives`. To compare a
    model with two baselines, run `tools/analysis/instance_baselines.py` on the predictions saved by
    `--out`. One baseline always returns one box, and the other never returns a box.

    Args:
        prefix: If given, each metric is reported as `prefix/name`.
        presence_min_area: `presence_auc` leaves out a category whose boxes together cover at most
            this fraction of the image.
        f1_protocol: 'official' follows gRefCOCO's own evaluation, which reads all true boxes of a
            text and matches boxes by generalized IoU. 'mmdet' follows `gRefCOCOMetric` in
            MMDetection 3.3, which reads only the first true box and matches by IoU. With 'mmdet',
            finding both objects of a text that has two therefore counts as wrong. The protocols'
            `f1` values are not comparable, but `no_target_accuracy` and `target_accuracy` are the
            same in both. Both projects use a fixed threshold of 0.7 by default.
    """

    def __init__(
        self, prefix: str | None = None, presence_min_area: float = 0, f1_protocol: str = 'official'
    ) -> None:
        super().__init__(prefix)
        if not isinstance(presence_min_area, int | float) or not 0 <= presence_min_area < 1:
            raise InputError(
                f'presence_min_area is {presence_min_area!r}. Give a fraction of the photo from 0 '
                'to below 1, such as 0.02.'
            )
        if f1_protocol not in list(PROTOCOLS):
            raise InputError(f"f1_protocol is {f1_protocol!r}. Give 'official' or 'mmdet'.")
        self.presence_min_area = presence_min_area
        self.f1_protocol = f1_protocol
        self._mask_metric = RefSegMetric(prefix='mask')

    def process_sample(self, sample: dict) -> dict:
        """Keep the split, the boxes and, if there is a true mask, the masks' overlap."""
        num_boxes = len(sample['gt_bboxes']) if 'gt_bboxes' in sample else None
        result = dict(
            split=sample.get('split', ''), num_boxes=num_boxes, phrases=read_phrases(sample)
        )
        if num_boxes == 1:
            result['pred_box'] = sample['pred_bboxes'][0].tolist()
            result['gt_box'] = sample['gt_bboxes'][0].tolist()
        if num_boxes is not None and 'pred_instance_bboxes' in sample:
            result['instances'] = Instances.from_sample(sample)
        if num_boxes and (segmentation := sample.get('segmentation')):
            pred_masks = sample['pred_masks']
            size = tuple(pred_masks.shape[1:])
            gt_mask = decode_segmentation(segmentation, size, sample.get('img_path', ''))
            gt_masks = BitmapMasks(gt_mask[None], *size)
            mmdet_sample = dict(pred_instances=dict(masks=pred_masks), gt_masks=gt_masks)
            self._mask_metric.process({}, [mmdet_sample])
            result['overlap'] = [float(value) for value in self._mask_metric.results.pop()]
        return result

    def _compute_scores(self, results: list[dict], is_single_box: bool) -> dict[str, float]:
        scores = {}
        if singles := [result for result in results if result['num_boxes'] == 1]:
            scores['box_accuracy'] = _compute_box_accuracy(singles)
        if overlaps := [result['overlap'] for result in results if 'overlap' in result]:
            rows = list(torch.tensor(overlaps, dtype=torch.float64))
            for name, percent in self._mask_metric.compute_metrics(rows).items():
                scores[f'mask_{name.lower()}'] = float(percent) / 100
        texts = [result['instances'] for result in results if 'instances' in result]
        if not is_single_box:
            scores |= compute_f1(texts, self.f1_protocol)
            scores |= compute_presence_auc(texts, self.presence_min_area)
            scores |= compute_phrase_recall([each for r in results for each in r['phrases']])
        return scores | compute_ap(texts)

    def _settle_min_score(self, results: list[dict], is_validation: bool) -> dict[str, float]:
        """Return the threshold. In validation, choose it and set it in `results`."""
        results = [result for result in results if 'instances' in result]
        if not results:
            return {}
        if is_validation:
            best = choose_min_score([result['instances'] for result in results], self.f1_protocol)
            for result in results:
                result['instances'] = replace(result['instances'], min_score=best)
        return {'min_score': results[0]['instances'].min_score}

    def compute_metrics(self, results: list) -> dict[str, float]:
        """Compute the scores overall and for each split, and log a table of the splits."""
        is_validation = MessageHub.get_current_instance().get_info('loop_stage') == 'val'
        is_single_box = all(result['num_boxes'] == 1 for result in results)
        threshold = {} if is_single_box else self._settle_min_score(results, is_validation)
        by_split = defaultdict(list)
        for result in results:
            by_split[result['split']].append(result)
        counts = {split: len(members) for split, members in by_split.items()}
        metrics = self._compute_scores(results, is_single_box)
        names, scores = list(metrics), dict.fromkeys(by_split, metrics.copy())
        metrics |= threshold
        if len(by_split) > 1:
            for split, members in by_split.items():
                scores[split] = self._compute_scores(members, is_single_box)
                metrics |= {f'{split}/{name}': score for name, score in scores[split].items()}
        if set(names) <= set(_SINGLE_BOX_NAMES):
            table = _format_single_box_table(counts, scores)
        else:
            table = _format_long_table(counts, scores, names)
        # With one split, every validation would print its scores twice.
        file_only = is_validation and len(by_split) == 1
        MMLogger.get_current_instance().info(table, extra={'file_only': file_only})
        _warn_of_gaps(results, is_single_box)
        return metrics
