"""Saves predictions for `--out`."""

from collections.abc import Sequence
from typing import Any

import mmengine
import numpy as np
import torch
from mmengine.logging import print_log
from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.masks import encode_mask


def _plain(name: str, value: Any) -> Any:
    if name == 'pred_masks':
        return [encode_mask(mask) for mask in value.cpu().numpy()]
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


@METRICS.register_module()
class DumpPredictions(GatheredMetric):
    """Writes each sample's fields as plain data, to .pkl, .json or .yaml.

    Masks are run-length encoded: as bitmaps, RefCOCO's would take over 10 GB.
    """

    def __init__(self, out_file_path: str) -> None:
        super().__init__()
        self.out_file_path = out_file_path

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            kept = (name for name in sample if not name.endswith('_embedding'))
            self.results.append({name: _plain(name, sample[name]) for name in kept})

    def compute_metrics(self, results: list) -> dict:
        mmengine.dump(results, self.out_file_path)
        print_log(f'Saved {len(results)} predictions to {self.out_file_path}.', logger='current')
        return {}
