"""Validation of pretraining."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import GatheredMetric


@METRICS.register_module()
class PretrainingMetric(GatheredMetric):
    """The unweighted `mlm_loss`, `mim_loss` and `itm_loss`; `mlm_accuracy` and `itm_accuracy`."""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results.extend(sample['objectives'] for sample in data_samples)

    def compute_metrics(self, results: list) -> dict[str, float]:
        metrics = {}
        for name in results[0]:
            for field, label in (('losses', 'loss'), ('correct', 'accuracy')):
                if values := [v for result in results for v in result[name].get(field, ())]:
                    metrics[f'{name}_{label}'] = fmean(values)
        return metrics
