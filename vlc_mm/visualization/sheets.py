"""Lay titled images out in a grid, a "sheet", and render it with Matplotlib."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

_CHARACTERS_PER_INCH = 12
_LINE_HEIGHT, _GAP = 0.19, 0.08  # In inches, like every length in this module.


class Panel(NamedTuple):
    """One cell of a sheet: an `(H, W, 3)` uint8 RGB picture, and the title above it."""

    picture: np.ndarray
    title: str = ''


def wrap_text(text: str, inches: float) -> str:
    """Wrap text to a width, keeping at most six paragraphs of four lines each."""
    width = int(inches * _CHARACTERS_PER_INCH)
    lines = text.encode(errors='replace').decode().splitlines()[:6]  # Replaces lone surrogates.
    return '\n'.join(textwrap.fill(line, width, max_lines=4, placeholder=' ...') for line in lines)


def render_figure(figure: Figure) -> Image.Image:
    """Render a figure to an RGB image, without a display or pyplot's global state."""
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'Glyph .* missing')  # It shows as an empty box.
        canvas.draw()
    return Image.fromarray(np.array(canvas.buffer_rgba())[..., :3])


def split_into_rows(panels: Sequence[Panel], columns: int) -> list[Sequence[Panel]]:
    """Split panels into rows of `columns`. The last row may be shorter."""
    return [panels[start : start + columns] for start in range(0, len(panels), columns)]


def render_sheet(rows: Sequence[Sequence[Panel]], title: str = '') -> Image.Image:
    """Render rows of panels under a title, as one RGB image.

    All titles are drawn as plain text: dollar signs do not start Matplotlib's math mode.
    """
    columns = max(len(row) for row in rows)
    cell_width = min(5.0, 14 / columns)
    width = columns * (cell_width + _GAP) + _GAP
    title = wrap_text(title, 0.8 * width)
    # The cells are placed first, measuring from the top, since they decide the figure's height.
    height = 1.25 * _LINE_HEIGHT * len(title.splitlines()) + _GAP
    cells = []
    for row in rows:
        texts = [wrap_text(panel.title, cell_width) for panel in row]
        aspect = max(panel.picture.shape[0] / panel.picture.shape[1] for panel in row)
        cell_height = cell_width * min(aspect, 1.35)
        height += _LINE_HEIGHT * max(len(text.splitlines()) for text in texts) + _GAP + cell_height
        for column, (panel, text) in enumerate(zip(row, texts, strict=True)):
            left = _GAP + column * (cell_width + _GAP)
            cells.append((panel.picture, text, left, height, cell_height))
        height += _GAP
    figure = Figure(figsize=(width, height), dpi=100)
    for picture, text, left, bottom, cell_height in cells:
        rectangle = (left / width, 1 - bottom / height, cell_width / width, cell_height / height)
        axes = figure.add_axes(rectangle, anchor='N')
        axes.imshow(picture)
        axes.set_axis_off()
        axes.set_title(text, fontsize=10, pad=4, parse_math=False)
    figure.text(0.5, 1 - _GAP / height, title, ha='center', va='top', size=12, parse_math=False)
    return render_figure(figure)
