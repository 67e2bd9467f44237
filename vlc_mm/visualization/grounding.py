"""Draw grounding predictions: the phrase, the boxes and the mask, beside the heat map."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlc_mm.datasets.images import read_bgr
from vlc_mm.evaluation.masks import decode_segmentation
from vlc_mm.visualization import overlays
from vlc_mm.visualization.sheets import Panel, render_sheet, split_into_rows


def make_heat_map_panel(image: np.ndarray, affinity: np.ndarray, label: str = 'affinity') -> Panel:
    """Make a panel of a heat map over an RGB image, titled with `label` and the map's range."""
    title = f'{label}, {affinity.min():.2f} to {affinity.max():.2f}'
    return Panel(overlays.draw_heat_map(image, affinity), title)


def _make_panels(sample: Mapping[str, Any]) -> list[Panel]:
    height, width = sample['ori_shape']
    bgr = read_bgr(sample['img_path'], (height, width))
    image = drawn = overlays.resize_for_display(bgr[..., ::-1])
    scale = [width, height, width, height]
    mask = next(iter(sample.get('pred_masks', ())), None)
    if isinstance(mask, dict):
        mask = decode_segmentation(mask, (height, width), sample['img_path'])
    if len(gt_boxes := sample.get('gt_bboxes', ())):
        colour = overlays.GROUND_TRUTH_COLOUR
        drawn = overlays.draw_boxes(drawn, np.array(gt_boxes) / scale, colour=colour, width=7)
    if len(pred_boxes := sample.get('pred_bboxes', ())):
        drawn = overlays.draw_boxes(drawn, np.array(pred_boxes) / scale, mask)
    affinity = np.array(sample['pred_affinity'])
    return [Panel(drawn, sample['text']), make_heat_map_panel(image, affinity)]


def draw_groundings(samples: Sequence[Mapping[str, Any]], columns: int = 3) -> np.ndarray:
    """Draw grounding predictions in a grid.

    Args:
        samples: Dicts such as those that `vlc-mm test --out` saves. Each needs `img_path`,
            `ori_shape`, `text` and `pred_affinity`, and may have `pred_masks`, and `pred_bboxes`
            and `gt_bboxes` as xyxy in the original image's pixels.
        columns: The number of samples in a row.

    Returns:
        An `(H, W, 3)` uint8 RGB image.
    """
    panels = [panel for sample in samples for panel in _make_panels(sample)]
    legend = 'Magenta: the predicted box and mask. Green: the true box.'
    return np.array(render_sheet(split_into_rows(panels, 2 * columns), legend))
