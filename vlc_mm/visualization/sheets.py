"""Lays titled pictures out in rows."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

_CHARACTERS_AN_INCH = 11


class Panel(NamedTuple):
    picture: np.ndarray
    title: str = ''


def wrapped(text: str, inches: float) -> str:
    width = int(inches * _CHARACTERS_AN_INCH)
    lines = text.encode(errors='replace').decode().splitlines()
    return '\n'.join(textwrap.fill(line, width, max_lines=4, placeholder=' ...') for line in lines)


def rendered(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Glyph .* missing')  # It shows as an empty box.
        canvas.draw()
    return Image.fromarray(np.array(canvas.buffer_rgba())[..., :3])


def in_rows(panels: Sequence[Panel], columns: int) -> list[Sequence[Panel]]:
    return [panels[start : start + columns] for start in range(0, len(panels), columns)]


def sheet(rows: Sequence[Sequence[Panel]], title: str = '') -> Image.Image:
    """Titles are plain text, whatever signs they hold."""
    columns = max(map(len, rows))
    side = 4.5 if columns < 3 else 3.0
    title, heights = wrapped(title, side * columns * 0.85), []
    titles = [[wrapped(panel.title, side) for panel in row] for row in rows]
    for row in rows:
        tallest = max(panel.picture.shape[0] / panel.picture.shape[1] for panel in row)
        heights.append(side * min(max(tallest, 0.2), 1.4))
    lines = sum(max(text.count('\n') + 1 for text in row) for row in titles)
    text_height = 0.22 * lines + 0.26 * len(title.splitlines()) + 0.1 * len(rows)
    figure = Figure(figsize=(side * columns, sum(heights) + text_height), layout='constrained')
    grid = figure.subplots(len(rows), columns, squeeze=False, height_ratios=heights)
    for cells, row, texts in zip(grid, rows, titles, strict=True):
        for axes in cells:
            axes.set_axis_off()
        for axes, panel, text in zip(cells, row, texts, strict=False):
            axes.imshow(panel.picture)
            axes.set_title(text, fontsize=10, parse_math=False)
    if title:
        figure.suptitle(title, fontsize=12, parse_math=False)
    return rendered(figure)
