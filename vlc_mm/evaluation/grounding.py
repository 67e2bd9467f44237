"""Box and mask scores of visual grounding.

MMDetection's `RefExpMetric` and `RefSegMetric` do the scoring, so that the numbers compare with
those of its models. This module adapts our samples to their inputs.
"""

import io
import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from mmdet.evaluation import RefExpMetric, RefSegMetric
from mmdet.structures.mask import BitmapMasks
from mmengine.logging import MessageHub, MMLogger, print_log
from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.masks import decode_segmentation

_SCORE_NAMES = ('box_accuracy', 'mask_ciou', 'mask_miou')


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Hide the errors and zeros that `RefExpMetric` prints for data sets that it was not given."""
    logger = MMLogger.get_current_instance()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled


def _compute_box_accuracy(results: list[dict]) -> float:
    # RefExpMetric reads the labels from an MDETR-style file, which has one image entry for each
    # expression and must name a data set that the metric knows.
    images, annotations, predictions = [], [], []
    for index, result in enumerate(results):
        x1, y1, x2, y2 = result['gt_box']
        images.append(dict(id=index, dataset_name='refcoco'))
        annotations.append(dict(id=index, image_id=index, bbox=[x1, y1, x2 - x1, y2 - y1]))
        predictions.append(dict(img_id=index, bboxes=np.array([result['pred_box']])))
    with TemporaryDirectory() as folder, _suppress_output():
        file = Path(folder, 'expressions.json')
        file.write_text(json.dumps(dict(images=images, annotations=annotations)))
        metric = RefExpMetric(str(file), topk=(1,))
        return float(metric.compute_metrics(predictions)['refcoco_precision@1'])


def _format_table_row(split: str, *cells: object) -> str:
    return f'\n{split:<16}' + ''.join(f'{cell:>14}' for cell in cells)


@METRICS.register_module()
class GroundingMetric(GatheredMetric):
    """Score the predicted box of each expression, and its mask where the data set has masks.

    The scores are fractions:

    - `box_accuracy`: the boxes whose IoU with the true box is at least 0.5.
    - `mask_ciou`: the sum of the masks' intersections over the sum of their unions.
    - `mask_miou`: the mean IoU of the masks.

    With several splits, each also gets its own scores, such as `refcoco_val/box_accuracy`.
    """

    def __init__(self, prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._mask_metric = RefSegMetric(prefix='mask')

    def process_sample(self, sample: dict) -> dict:
        """Keep the split, both boxes and, if there is a true mask, the masks' overlap."""
        result = dict(
            split=sample.get('split', ''),
            pred_box=sample['pred_bboxes'][0].tolist(),
            gt_box=sample['gt_bboxes'][0].tolist(),
        )
        if segmentation := sample.get('segmentation'):
            pred_masks = sample['pred_masks']
            size = tuple(pred_masks.shape[1:])
            gt_mask = decode_segmentation(segmentation, size, sample.get('img_path', ''))
            gt_masks = BitmapMasks(gt_mask[None], *size)
            mmdet_sample = dict(pred_instances=dict(masks=pred_masks), gt_masks=gt_masks)
            self._mask_metric.process({}, [mmdet_sample])
            result['overlap'] = [float(value) for value in self._mask_metric.results.pop()]
        return result

    def _compute_scores(self, results: list[dict]) -> dict[str, float]:
        scores = {'box_accuracy': _compute_box_accuracy(results)}
        if overlaps := [result['overlap'] for result in results if 'overlap' in result]:
            rows = list(torch.tensor(overlaps, dtype=torch.float64))
            for name, percent in self._mask_metric.compute_metrics(rows).items():
                scores[f'mask_{name.lower()}'] = float(percent) / 100
        return scores

    def compute_metrics(self, results: list) -> dict[str, float]:
        """Compute the scores overall and for each split, and log a table of the splits."""
        by_split = defaultdict(list)
        for result in results:
            by_split[result['split']].append(result)
        metrics = self._compute_scores(results)
        table = _format_table_row('split', 'expressions', *_SCORE_NAMES)
        for split, split_results in by_split.items():
            scores = self._compute_scores(split_results)
            cells = [f'{scores[name]:.4f}' if name in scores else '-' for name in _SCORE_NAMES]
            table += _format_table_row(split, len(split_results), *cells)
            if len(by_split) > 1:
                metrics.update({f'{split}/{name}': score for name, score in scores.items()})
        # With one split, every validation would print its scores twice.
        is_validation = MessageHub.get_current_instance().get_info('loop_stage') == 'val'
        file_only = is_validation and len(by_split) == 1
        MMLogger.get_current_instance().info(table, extra={'file_only': file_only})
        num_masks = sum('overlap' in result for result in results)
        if 0 < num_masks < len(results):
            text = f'Mask scores cover the {num_masks} of {len(results)} expressions with a mask.'
            print_log(text, logger='current', level=logging.WARNING)
        return metrics
