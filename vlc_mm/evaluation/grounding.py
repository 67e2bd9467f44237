"""Adapters to MMDetection's `RefExpMetric` and `RefSegMetric`, which do the scoring."""

import io
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from mmdet.evaluation import RefExpMetric, RefSegMetric
from mmdet.structures.mask import BitmapMasks
from mmengine.logging import MMLogger, print_log
from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.masks import decode_segmentation


@contextmanager
def _silenced() -> Iterator[None]:
    """`RefExpMetric` prints errors and zeros for the variants that it was not given."""
    logger = MMLogger.get_current_instance()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled


def _box_accuracy(results: list[dict]) -> float:
    # It wants an MDETR-style file, with one image entry an expression, of a variant that it knows.
    images, annotations, predictions = [], [], []
    for index, result in enumerate(results):
        left, top, right, bottom = result['truth']
        images.append(dict(id=index, dataset_name='refcoco'))
        annotations.append(
            dict(id=index, image_id=index, bbox=[left, top, right - left, bottom - top])
        )
        predictions.append(dict(img_id=index, bboxes=np.array([result['box']])))
    with TemporaryDirectory() as folder, _silenced():
        file = Path(folder, 'expressions.json')
        file.write_text(json.dumps(dict(images=images, annotations=annotations)))
        metric = RefExpMetric(str(file), topk=(1,))
        return float(metric.compute_metrics(predictions)['refcoco_precision@1'])


@METRICS.register_module()
class GroundingMetric(GatheredMetric):
    """`box_accuracy` (IoU >= 0.5) and, where the data has masks, `mask_ciou` and `mask_miou`.

    All are fractions over every expression. With several splits, each also gets its own, as in
    `refcoco_val/box_accuracy`.
    """

    def __init__(self, prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._masks = RefSegMetric(prefix='mask')

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            result = dict(
                split=sample.get('split', ''),
                box=sample['pred_bboxes'][0].tolist(),
                truth=sample['gt_bboxes'][0].tolist(),
            )
            if sample.get('segmentation'):
                predicted = sample['pred_masks']
                size = (predicted.shape[1], predicted.shape[2])
                truth = decode_segmentation(
                    sample['segmentation'], size, sample.get('img_path', '')
                )
                masks = BitmapMasks(truth[None], *size)
                self._masks.process(
                    {}, [dict(pred_instances=dict(masks=predicted), gt_masks=masks)]
                )
                result['overlap'] = [float(value) for value in self._masks.results.pop()]
            self.results.append(result)

    def _scores(self, results: list[dict]) -> dict[str, float]:
        scores = {'box_accuracy': _box_accuracy(results)}
        if overlaps := [result['overlap'] for result in results if 'overlap' in result]:
            masks = self._masks.compute_metrics(list(torch.tensor(overlaps, dtype=torch.float64)))
            scores.update({f'mask_{k.lower()}': float(v) / 100 for k, v in masks.items()})
        return scores

    def compute_metrics(self, results: list) -> dict[str, float]:
        splits = defaultdict(list)
        for result in results:
            splits[result['split']].append(result)
        by_split = {name: self._scores(members) for name, members in splits.items()}
        print_log(_table(by_split, splits), logger='current')
        if 0 < (masked := sum('overlap' in result for result in results)) < len(results):
            message = f'Mask scores cover the {masked} of {len(results)} expressions with a mask.'
            print_log(message, logger='current', level=logging.WARNING)
        metrics = self._scores(results)
        if len(splits) > 1:
            metrics.update(
                {f'{s}/{k}': v for s, scores in by_split.items() for k, v in scores.items()}
            )
        return metrics


def _table(by_split: dict[str, dict[str, float]], splits: dict[str, list]) -> str:
    columns = ('box_accuracy', 'mask_ciou', 'mask_miou')
    rows: list[tuple[str, ...]] = [('split', 'expressions', *columns)]
    for name, scores in by_split.items():
        cells = (f'{scores[column]:.4f}' if column in scores else '-' for column in columns)
        rows.append((name, str(len(splits[name])), *cells))
    return ''.join(f'\n{row[0]:<16}' + ''.join(f'{cell:>14}' for cell in row[1:]) for row in rows)
