"""Draw the demo's boxes, masks and heat maps at any size.

These functions stay in 8 bits, since `vlc_mm.visualization.overlays` would need gigabytes for a
full-size photo.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from vlc_mm.inference.results import Grounding
from vlc_mm.ops.decoding import ACTIVATIONS

# One for each phrase. All are light enough for black text.
COLORS = ('#ff3df2', '#00e5ff', '#ffe000', '#2bff88', '#ff8a1f', '#9db4ff', '#ff7070', '#d8d8d8')
_FONT = os.path.join(matplotlib.get_data_path(), 'fonts', 'ttf', 'DejaVuSans-Bold.ttf')
_MAX_MASK_BYTES = 200_000_000


def draw_mask(result: Grounding, size: tuple[int, int]) -> Image.Image:
    """Return an image of (width, height) that is white on the objects and black elsewhere."""
    scale = np.tile(np.divide(size, result.recipe.size[::-1]), 2)
    recipe = result.recipe.resize(*size[::-1])
    boxes = [tuple((scale * box).tolist()) for box in result.boxes]
    union = np.zeros(size[::-1], bool)
    step = max(1, _MAX_MASK_BYTES // (size[0] * size[1]))
    for start in range(0, len(boxes), step):
        union |= replace(result, recipe=recipe, boxes=boxes[start : start + step]).masks.any(axis=0)
    return Image.fromarray(union).convert('L')


def draw_objects(photo: Image.Image, results: Sequence[Grounding], only: int = -1) -> Image.Image:
    """Tint the masks and outline the boxes on a copy of an RGB photo, in each phrase's color.

    Args:
        photo: The photo, at any scale.
        results: The result of each phrase. Their boxes are numbered from 1, in order.
        only: The index of the only result to draw, or -1 to draw them all.
    """
    picture, boxes, number = photo.copy(), [], 1
    for index, (result, color) in enumerate(zip(results, COLORS, strict=False)):
        if only in (-1, index):
            picture.paste(color, mask=draw_mask(result, photo.size).point([0] + [80] * 255))
            scale = np.tile(np.divide(photo.size, result.recipe.size[::-1]), 2)
            boxes += [(number + n, scale * box, color) for n, box in enumerate(result.boxes)]
        number += len(result.boxes)

    canvas, side = ImageDraw.Draw(picture), max(photo.size)
    line, font = max(1, round(side / 170)), ImageFont.truetype(_FONT, max(8, side // 24))
    for _, box, color in boxes:
        canvas.rectangle(box.tolist(), outline=color, width=line)
    labels: list[np.ndarray] = []
    for number, box, color in boxes:
        extent = np.add(font.getbbox(str(number), anchor='lt')[2:], 3 * line)
        corner = np.minimum(box[:2], photo.size - extent).clip(0)
        for other in labels:  # Two phrases often find the same object.
            if (corner < other[2:]).all() and (other[:2] < corner + extent).all():
                corner[0] = other[2]
        labels.append(np.concatenate([corner, corner + extent]))
        canvas.rectangle(labels[-1].tolist(), fill=color)
        canvas.text(tuple(corner + 1.5 * line), str(number), 'black', font, anchor='lt')
    return picture


def draw_heat_map(photo: Image.Image, result: Grounding) -> Image.Image:
    """Blend a result's heat map with a gray copy of an RGB photo.

    With a threshold, the colors span scores from 0 to 1, so the map of an absent object is dark.
    Without one, they span the map's own range.
    """
    values = result.affinity
    if result.min_score is None:
        values = (values - values.min()) / max(float(np.ptp(values)), 1e-6)
    else:
        values = ACTIVATIONS['sigmoid'](result.gain * torch.tensor(values)).numpy()
    heat = Image.fromarray((255 * values).round().astype(np.uint8))
    heat = heat.resize(photo.size, Image.Resampling.BILINEAR)
    heat.putpalette(matplotlib.colormaps['inferno'](np.arange(256), bytes=True)[:, :3].tobytes())
    return Image.blend(photo.convert('L').convert('RGB'), heat.convert('RGB'), 0.7)
