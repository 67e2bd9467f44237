"""Draw heat maps, clusters, boxes and masks over an image.

Every public function takes an `(H, W, 3)` uint8 RGB image and returns a new one.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from mmengine.visualization import Visualizer
from numpy.typing import ArrayLike
from PIL import Image

PREDICTED_COLOUR = (255, 61, 242)  # Magenta.
GROUND_TRUTH_COLOUR = (43, 255, 136)  # Green.
CROWD_COLOUR = (255, 255, 255)
COSINE_RANGE = (-1.0, 1.0)
_LONGER_SIDE = 640
_LABEL_SIZE = np.array([62, 26])  # The pixels that a score such as 0.95 takes.


def _resize(values: np.ndarray, shape: tuple[int, ...], method: Image.Resampling) -> np.ndarray:
    return np.array(Image.fromarray(values).resize((shape[1], shape[0]), method))


def _blend_over_grey(image: np.ndarray, colours: np.ndarray, opacity: float) -> np.ndarray:
    """Blend a colour map's RGBA output, from 0 to 1, over a grey copy of `image`."""
    grey = image @ np.array([0.299, 0.587, 0.114])
    return ((1 - opacity) * grey[..., None] + opacity * 255 * colours[..., :3]).astype(np.uint8)


def resize_for_display(image: np.ndarray) -> np.ndarray:
    """Resize an image to a fixed longer side, so that lines look equally thick on every image."""
    size = [max(1, round(side * _LONGER_SIDE / max(image.shape[:2]))) for side in image.shape[:2]]
    return _resize(np.ascontiguousarray(image), tuple(size), Image.Resampling.BICUBIC)


def draw_heat_map(
    image: np.ndarray,
    values: np.ndarray,
    opacity: float = 0.6,
    limits: tuple[float, float] | None = None,
) -> np.ndarray:
    """Draw a heat map over a grey copy of the image.

    Args:
        image: The image.
        values: A 2D map of any size, which is stretched over the whole image.
        opacity: The heat map's weight in the blend, from 0 to 1.
        limits: The values that are drawn black and yellow. By default, the map's own extremes.
    """
    heat = _resize(values.astype(np.float32), image.shape, Image.Resampling.BILINEAR)
    low, high = limits or (heat.min(), heat.max())
    heat = (heat - low) / max(float(high - low), 1e-6)
    return _blend_over_grey(image, colormaps['inferno'](heat), opacity)


def draw_label_map(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Colour the image by a 2D map of integers from 0 to 19, which is stretched over all of it."""
    labels = _resize(labels.astype(np.uint8), image.shape, Image.Resampling.NEAREST)
    # The palette's even entries are its strong colours, so they are used first.
    return _blend_over_grey(image, colormaps['tab20'](labels % 10 * 2 + labels // 10), 0.6)


def draw_boxes(
    image: np.ndarray,
    boxes: ArrayLike,
    mask: np.ndarray | None = None,
    colour: tuple[int, int, int] = PREDICTED_COLOUR,
    width: float = 4,
    scores: Sequence[float] = (),
) -> np.ndarray:
    """Outline boxes on the image, and tint a mask.

    Args:
        image: The image.
        boxes: `(N, 4)`, xyxy as fractions of the image's width and height. N may be 0.
        mask: A 2D boolean mask of any size, which is stretched over the whole image.
        colour: The RGB colour of the lines and the tint.
        width: The width of the lines, in points.
        scores: If given, a number to write in the corner of each box.
    """
    if mask is not None:
        inside = _resize(mask.astype(np.uint8) * 255, image.shape, Image.Resampling.BILINEAR) > 127
        image = np.where(inside[..., None], 0.6 * image + 0.4 * np.array(colour), image)
    if not np.size(boxes):
        return image.astype(np.uint8)
    canvas = Visualizer(image=image.astype(np.uint8))
    last_pixel = np.array(image.shape[1::-1] * 2) - 1
    margin = np.minimum(2, last_pixel / 2)  # A line on the image's edge would be half hidden.
    corners = (np.array(boxes) * last_pixel).clip(margin, last_pixel - margin)
    canvas.draw_bboxes(corners, edge_colors=colour, line_widths=width, alpha=1)
    if len(scores):
        places = np.minimum(corners[:, :2] + 3, np.maximum(last_pixel[:2] - _LABEL_SIZE, 0))
        backing = dict(facecolor=np.divide(colour, 255), edgecolor='none', pad=2)
        texts = [f'{score:.2f}' for score in scores]
        canvas.draw_texts(texts, places, font_sizes=16, colors='black', bboxes=backing)
    return canvas.get_image()
