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
    """Score the boxes that are predicted for each text, and its mask where the data has masks.

    The scores are fractions. Each is reported only if some text is of the kind that it needs.

    - `box_accuracy`: of the texts with one object, those whose box has an IoU of at least 0.5.
    - `mask_ciou`: the sum of the masks' intersections over the sum of their unions.
    - `mask_miou`: the mean IoU of the masks. A text's objects make one mask, and a text with no
      target has none.
    - `ap`, `ap50`: COCO's box AP, over the texts that are categories of a detection file.

    Unless every text has exactly one object, there are also:

    - `f1`: the texts whose objects are all found, with no other box (gRefCOCO's Pr@F1=1).
    - `no_target_accuracy`: of the texts with no target, those for which no box is found.
    - `target_accuracy`: of the other texts, those for which some box is found.
    - `min_score`: the threshold for those three. Validation chooses the one with the best `f1`
      over all splits, and a test uses the model's.
    - `presence_auc`: how well the top score tells texts with a target from texts with none.
    - `phrase_recall_1`, `_5` and `_10`: Flickr30k Entities' recall of the phrases in a text.

    With several splits, each also gets its own scores, such as `refcoco_val/box_accuracy`.

    Args:
        prefix: If given, each score is reported as `prefix/name`.
        presence_min_area: `presence_auc` leaves out a category whose boxes together cover no more
            than this fraction of the photo.
        f1_protocol: 'official' is gRefCOCO's own evaluation. 'mmdet' is that of MMDetection 3.3,
            which reads only the first object of each text and matches by IoU instead of GIoU.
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
