"""Marks on a photo. Each function takes and returns RGB bytes `(H, W, 3)`."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from mmengine.visualization import Visualizer
from numpy.typing import ArrayLike
from PIL import Image

PREDICTED, TRUE = (255, 61, 242), (43, 255, 136)
_SIDE = 640


def _resized(values: np.ndarray, like: Sequence[int], method: Image.Resampling) -> np.ndarray:
    return np.array(Image.fromarray(values).resize((like[1], like[0]), method))


def fitted(photo: np.ndarray) -> np.ndarray:
    """With one longer side for all, so that lines look alike on every photo."""
    size = [max(1, round(side * _SIDE / max(photo.shape[:2]))) for side in photo.shape[:2]]
    return _resized(np.ascontiguousarray(photo), size, Image.Resampling.BICUBIC)


def _blended(photo: np.ndarray, colours: np.ndarray, share: float) -> np.ndarray:
    grey = photo @ np.array([0.299, 0.587, 0.114])
    return ((1 - share) * grey[..., None] + share * 255 * colours[..., :3]).astype(np.uint8)


def with_heat(photo: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` span the photo. Their least is black, and their greatest yellow."""
    smooth = _resized(values.astype(np.float32), photo.shape, Image.Resampling.BILINEAR)
    spread = max(float(smooth.max() - smooth.min()), 1e-6)
    return _blended(photo, colormaps['inferno']((smooth - smooth.min()) / spread), 0.6)


def with_labels(photo: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A colour for each of up to 20 whole numbers."""
    cells = _resized(labels.astype(np.uint8), photo.shape, Image.Resampling.NEAREST)
    # The palette's even entries are its strong ones.
    return _blended(photo, colormaps['tab20'](cells % 10 * 2 + cells // 10), 0.6)


def with_outlines(
    photo: np.ndarray,
    boxes: ArrayLike,
    mask: np.ndarray | None = None,
    colour: tuple[int, int, int] = PREDICTED,
    width: float = 4,
) -> np.ndarray:
    """`boxes` are xyxy in fractions of the photo, and `mask` spans it at any size."""
    if mask is not None:
        inside = _resized(mask.astype(np.uint8) * 255, photo.shape, Image.Resampling.BILINEAR) > 127
        photo = np.where(inside[..., None], 0.6 * photo + 0.4 * np.array(colour), photo)
    canvas = Visualizer(image=photo.astype(np.uint8))
    # A line on the photo's edge would be half lost.
    last = np.array(photo.shape[1::-1] * 2) - 1
    corners = (np.array(boxes) * last).clip(np.minimum(2, last / 2), np.maximum(last - 2, last / 2))
    canvas.draw_bboxes(corners, edge_colors=colour, line_widths=width, alpha=1)
    return canvas.get_image()
