"""Draws a phrase, its heat map, and the predicted and true boxes."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from vlc_mm.datasets.images import read_bgr

_BOXES = (('gt_bboxes', 'true', '#2bff88', '--'), ('pred_bboxes', 'predicted', '#ff3df2', '-'))


def _draw(photo_axes: Axes, map_axes: Axes, sample: Mapping[str, Any]) -> None:
    height, width = sample['ori_shape']
    extent = (0, width, height, 0)
    photo_axes.imshow(read_bgr(sample['img_path'], (height, width))[..., ::-1], extent=extent)
    photo_axes.set_title(textwrap.fill(sample['text'], 30), fontsize=9, parse_math=False)
    affinity = np.array(sample['pred_affinity'])
    map_axes.imshow(affinity, 'inferno', extent=extent, interpolation='bilinear')
    map_axes.set_title(f'affinity, {affinity.min():.2f} to {affinity.max():.2f}', fontsize=9)
    for key, label, colour, style in _BOXES:
        for left, top, right, bottom in sample.get(key, ()):
            frame: dict = dict(
                fill=False, edgecolor=colour, linestyle=style, linewidth=2, label=label
            )
            photo_axes.add_patch(Rectangle((left, top), right - left, bottom - top, **frame))


def draw_groundings(samples: Sequence[Mapping[str, Any]], columns: int = 3) -> np.ndarray:
    """An RGB picture of predictions, given as plain data like that which `--out` saves."""
    columns = min(columns, len(samples))
    rows = -(-len(samples) // columns)
    figure = Figure(figsize=(4.6 * columns, 2.7 * rows + 0.4), layout='constrained')
    axes = figure.subplots(rows, 2 * columns, squeeze=False).ravel()
    for panel in axes:
        panel.set_axis_off()
    for index, sample in enumerate(samples):
        _draw(axes[2 * index], axes[2 * index + 1], sample)
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc='outside lower center', ncols=2, frameon=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
