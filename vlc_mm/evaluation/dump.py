"""The metric that `vlc-mm test --out FILE` adds to save every prediction."""

from pathlib import Path
from typing import Any

import mmengine
import numpy as np
import torch
from mmengine.logging import print_log
from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.instances import Instances
from vlc_mm.evaluation.masks import encode_mask
from vlc_mm.files import write_output


def dump_atomically(content: Any, target: str | Path) -> None:
    """Like `mmengine.dump`, but a local file appears whole or not at all."""
    if '://' in str(target):
        mmengine.dump(content, target)
    else:
        write_output(target, mmengine.dump(content, file_format=str(target).rpartition('.')[2]))


def _to_plain_data(name: str, value: Any) -> Any:
    if name == 'pred_masks':
        return [encode_mask(mask) for mask in value.cpu().numpy()]
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if name == 'pred_phrase_instances':
        return [_to_plain_data('', candidates) for candidates in value]
    return list(value) if isinstance(value, tuple) else value


def _is_rightly_empty(sample: dict) -> bool:
    """Return whether a grounding sample has no target, and the model found none."""
    if 'pred_instance_scores' not in sample or 'gt_bboxes' not in sample:
        return False
    return not len(sample['gt_bboxes']) and not Instances.from_sample(sample).found.any()


@METRICS.register_module()
class DumpPredictions(GatheredMetric):
    """Saves the labels and predictions of every sample as a list of plain dicts.

    `vlc-mm test --out FILE` adds this metric. For retrieval, it saves the ten best captions of each
    image (`pred_texts`) and the ten best images of each caption (`pred_images`). For grounding, it
    saves the fields below. Boxes are (x1, y1, x2, y2) in the pixels of the original image.

    - `pred_bboxes`, `pred_score`: The single best box, and the highest cosine in the affinity map.
    - `pred_masks`, `pred_affinity`: The mask in COCO's run-length encoding, and the affinity map.
      To save space, both are left out if the text has no object and the model found none.
    - `pred_instance_bboxes`, `pred_instance_scores`, `min_score`: Every candidate object, best
      first, and the threshold. These fields are left out if the model has no threshold and the text
      is a referring expression with exactly one true box.
    - `pred_phrase_bboxes`, `pred_phrase_instances`: For each of `phrase_spans`, the single best
      box, and the candidates as rows of (x1, y1, x2, y2, score).

    Args:
        out_file_path: The .pkl, .json or .yaml file to write.
    """

    def __init__(self, out_file_path: str) -> None:
        super().__init__()
        self.out_file_path = out_file_path

    def process_sample(self, sample: dict) -> dict:
        """Convert the sample's fields to plain data, leaving out its embeddings."""
        names = [name for name in sample if not name.endswith('_embedding')]
        if _is_rightly_empty(sample):
            names = [name for name in names if name not in ('pred_affinity', 'pred_masks')]
        return {name: _to_plain_data(name, sample[name]) for name in names}

    def compute_metrics(self, results: list) -> dict:
        """Write the file, and return no scores."""
        dump_atomically(results, self.out_file_path)
        print_log(f'Saved {len(results)} predictions to {self.out_file_path}.', logger='current')
        return {}
