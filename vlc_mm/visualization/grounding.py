"""Draws a phrase, its heat map, the predicted box and mask, and the true box."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlc_mm.datasets.images import read_bgr
from vlc_mm.evaluation.masks import decode_segmentation
from vlc_mm.visualization.overlays import TRUE, fitted, with_heat, with_outlines
from vlc_mm.visualization.sheets import Panel, in_rows, sheet


def heat_panel(photo: np.ndarray, affinity: np.ndarray, label: str = 'affinity') -> Panel:
    title = f'{label}, {affinity.min():.2f} to {affinity.max():.2f}'
    return Panel(with_heat(photo, affinity), title)


def _panels(sample: Mapping[str, Any]) -> list[Panel]:
    height, width = sample['ori_shape']
    photo = marked = fitted(read_bgr(sample['img_path'], (height, width))[..., ::-1])
    size, mask = [width, height] * 2, next(iter(sample.get('pred_masks', ())), None)
    if isinstance(mask, dict):
        mask = decode_segmentation(mask, (height, width), sample['img_path'])
    if len(truth := sample.get('gt_bboxes', ())):
        marked = with_outlines(marked, np.array(truth) / size, colour=TRUE, width=7)
    if len(predicted := sample.get('pred_bboxes', ())):
        marked = with_outlines(marked, np.array(predicted) / size, mask)
    return [Panel(marked, sample['text']), heat_panel(photo, np.array(sample['pred_affinity']))]


def draw_groundings(samples: Sequence[Mapping[str, Any]], columns: int = 3) -> np.ndarray:
    """An RGB picture of predictions, given as plain data like that which `--out` saves."""
    panels = [panel for sample in samples for panel in _panels(sample)]
    legend = 'Magenta: the predicted box and mask. Green: the true box.'
    return np.array(sheet(in_rows(panels, 2 * columns), legend))
