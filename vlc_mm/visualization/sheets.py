"""Lays titled pictures out in rows."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

# Lengths are in inches.
_CHARACTERS_AN_INCH, _LINE, _GAP = 12, 0.19, 0.08


class Panel(NamedTuple):
    picture: np.ndarray
    title: str = ''


def wrapped(text: str, inches: float) -> str:
    width = int(inches * _CHARACTERS_AN_INCH)
    lines = text.encode(errors='replace').decode().splitlines()[:6]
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
    side = min(5.0, 14 / columns)
    width = columns * (side + _GAP) + _GAP
    title = wrapped(title, 0.8 * width)
    bottom = 1.25 * _LINE * len(title.splitlines()) + _GAP
    placed = []
    for row in rows:
        texts = [wrapped(panel.title, side) for panel in row]
        tallest = max(panel.picture.shape[0] / panel.picture.shape[1] for panel in row)
        height = side * min(tallest, 1.35)
        bottom += _LINE * max(len(text.splitlines()) for text in texts) + _GAP + height
        for column, (panel, text) in enumerate(zip(row, texts, strict=True)):
            placed.append((panel.picture, text, _GAP + column * (side + _GAP), bottom, height))
        bottom += _GAP
    figure = Figure(figsize=(width, bottom), dpi=100)
    for picture, text, left, lower, height in placed:
        axes = figure.add_axes((left / width, 1 - lower / bottom, side / width, height / bottom))
        axes.imshow(picture)
        axes.set(anchor='N')
        axes.set_axis_off()
        axes.set_title(text, fontsize=10, pad=4, parse_math=False)
    figure.text(0.5, 1 - _GAP / bottom, title, ha='center', va='top', size=12, parse_math=False)
    return rendered(figure)
