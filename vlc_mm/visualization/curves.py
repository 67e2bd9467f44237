"""Plots a run's losses and validation scores against its updates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from PIL import Image

from vlc_mm.visualization.sheets import render_figure

# Each curve's points by its name. A point begins with its update and its value.
Curves = dict[str, list[list[float]]]
_MAX_CURVES = 10  # Matplotlib has ten colours.
_MAX_DOTS = 40
_LOG_SCALE_RATIO = 20
_LEFT, _PLOT_WIDTH, _LEGEND_WIDTH = 0.7, 6.5, 2.8
_GAP, _PLOT_HEIGHT, _BOTTOM = 0.6, 2.3, 0.55


class Best(NamedTuple):
    """A best checkpoint: the score that chose it, that score's value, its update and its file."""

    score_name: str
    score: float
    update: int | None
    path: str


def _choose_curves(curves: Curves, best: Sequence[Best]) -> Curves:
    """Keep as many as have a colour: the best's score first, and those of single splits last."""
    chosen_by = {checkpoint.score_name for checkpoint in best}
    # A total with one term would be hidden behind that term.
    names = [name for name in curves if name == 'loss' or curves[name] != curves.get('loss')]
    names.sort(key=lambda name: (name not in chosen_by, '/' in name))
    return {name: curves[name] for name in names[:_MAX_CURVES]}


def _plot_curves(axes: Any, curves: Curves, is_loss: bool) -> None:
    for name, points in curves.items():
        updates, values = np.array(points)[:, :2].T
        marker = 'o' if len(points) <= _MAX_DOTS else None
        axes.plot(updates, values, label=name, linewidth=1.2, marker=marker, markersize=3)
    values = np.array([point[1] for points in curves.values() for point in points])
    if is_loss and values.min() > 0 and values.max() > _LOG_SCALE_RATIO * values.min():
        axes.set_yscale('log')  # A large loss would flatten the others.
        decades = np.log10(values.max() / values.min())
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 3 else (1,)))
        axes.yaxis.set_major_formatter('{x:g}')
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5))


def plot_curves(
    training: Curves, validation: Curves, best: Sequence[Best], max_updates: int
) -> Image.Image:
    """Plot each kind of curve in a panel of its own, one above the other.

    Args:
        training: The losses and any rewards.
        validation: The scores and any losses. This or `training` must have a point.
        best: The checkpoints to mark.
        max_updates: The run's planned length, where the horizontal axis ends.
    """
    panels: dict[str, Curves] = {}
    for stage, other, curves in (
        ('Training', 'reward', training),
        ('Validation', 'score', validation),
    ):
        panels[f'{stage} loss'] = {name: curves[name] for name in curves if 'loss' in name}
        panels[f'{stage} {other}'] = {name: curves[name] for name in curves if 'loss' not in name}
    panels = {title: curves for title, curves in panels.items() if curves}
    # The sizes are fixed, in inches, because Matplotlib's automatic layout draws everything twice.
    width = _LEFT + _PLOT_WIDTH + _LEGEND_WIDTH
    height = len(panels) * (_PLOT_HEIGHT + _GAP) + _BOTTOM
    figure = Figure(figsize=(width, height), dpi=100)
    last = max(max_updates, *(p[-1][0] for curves in panels.values() for p in curves.values()))
    for row, (title, curves) in enumerate(panels.items(), 1):
        bottom = height - row * (_PLOT_HEIGHT + _GAP)
        box = (_LEFT / width, bottom / height, _PLOT_WIDTH / width, _PLOT_HEIGHT / height)
        axes = figure.add_axes(box, xlim=(0, 1.02 * last))
        _plot_curves(axes, _choose_curves(curves, best), is_loss=title.endswith('loss'))
        for name, score, update, _ in best:
            if update is None:
                continue
            axes.axvline(update, color='0.4', linestyle=':', linewidth=1)
            if title.startswith('Validation') and name in curves:
                label = f'best checkpoint:\n{score:.4g} at update {update:,}'
                axes.plot(update, score, '*', color='black', markersize=12, label=label)
        note = f' ({_MAX_CURVES} of {len(curves)})' if len(curves) > _MAX_CURVES else ''
        axes.set_title(title + note, loc='left', fontsize=11, y=1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter('{x:,.0f}')
        axes.grid(alpha=0.3)
        axes.legend(loc='upper left', bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    axes.set_xlabel('Update')
    return render_figure(figure)
