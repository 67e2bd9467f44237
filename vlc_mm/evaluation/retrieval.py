"""Recall of retrieval, both ways."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mmpretrain.registry import METRICS

from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric

DEPTHS = (1, 5, 10)


@METRICS.register_module()
class RetrievalMetric(GatheredMetric):
    """Scores the rankings of `RetrievalLoop`.

    `text_recall_K` is the share of images with any of their captions among their first K, and
    `image_recall_K` the share of captions with their image among their first K.
    """

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for image in data_samples:
            if 'pred_texts' not in image:
                raise InputError(
                    "RetrievalMetric needs rankings. Set type='RetrievalLoop' in val_cfg and "
                    'test_cfg.'
                )
            own, ranked = set(image['text_indices']), image['pred_texts']
            texts = [
                [image['sample_idx'] in top[:k] for k in DEPTHS] for top in image['pred_images']
            ]
            self.results.append(([not own.isdisjoint(ranked[:k]) for k in DEPTHS], texts))

    def compute_metrics(self, results: list) -> dict[str, float]:
        hits = {
            'text': [image for image, _ in results],
            'image': [text for _, texts in results for text in texts],
        }
        metrics = {
            f'{found}_recall_{depth}': fmean(column)
            for found, queries in hits.items()
            for depth, column in zip(DEPTHS, zip(*queries, strict=True), strict=True)
        }
        return {**metrics, 'mean_recall': fmean(metrics.values())}
