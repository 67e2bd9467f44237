"""Zooming for grounding, whose optional second pass looks at a window around the first box."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_zoom_windows(boxes: Tensor, factor: float) -> Tensor:
    """Compute a window around each box that has the image's aspect ratio and stays inside it.

    Args:
        boxes: `(N, 4)` xyxy, in fractions of the image's width and height.
        factor: How many times the box's longer side, as such a fraction, the window spans.

    Returns:
        Windows `(N, 4)`, in the same coordinates. None is larger than the image.
    """
    sides = ((boxes[:, 2:] - boxes[:, :2]).amax(dim=1, keepdim=True) * factor).clamp(max=1)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    origins = torch.minimum((centres - sides / 2).clamp(min=0), 1 - sides)
    return torch.cat([origins, origins + sides], dim=1)


def crop_windows(images: Tensor, windows: Tensor) -> Tensor:
    """Crop a window out of each image, and enlarge it bilinearly to the size of the image.

    Args:
        images: Floats `(B, C, H, W)`.
        windows: `(B, 4)` xyxy, in fractions of the image's width and height.
    """
    scale = torch.diag_embed(windows[:, 2:] - windows[:, :2])
    shift = windows[:, :2] + windows[:, 2:] - 1
    with torch.autocast(images.device.type, enabled=False):
        transform = torch.cat([scale, shift[..., None]], dim=2).to(images.dtype)
        grid = F.affine_grid(transform, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode='border', align_corners=False)


class LazyMask(NamedTuple):
    """A mask that is decoded only on request, since its affinity map takes far less memory.

    Attributes:
        affinity: A cosine map `(rows, columns)` that spans `window`.
        window: An xyxy box in the image's pixels. The mask is false outside it.
        size: The image's (height, width).
        decode: Turns maps `(N, rows, columns)` and a (height, width) into boolean masks.
    """

    affinity: Tensor
    window: Sequence[float]
    size: tuple[int, int]
    decode: Callable[[Tensor, tuple[int, int]], Tensor]

    def resize(self, height: int, width: int) -> 'LazyMask':
        """Return the same mask for a resized copy of the image."""
        scales = [width / self.size[1], height / self.size[0]] * 2
        window = [edge * scale for edge, scale in zip(self.window, scales, strict=True)]
        return self._replace(window=window, size=(height, width))

    def mask(self) -> Tensor:
        """Decode the mask, as booleans `(1, height, width)`."""
        left, top = map(math.floor, self.window[:2])
        right, bottom = map(math.ceil, self.window[2:])
        mask = self.affinity.new_zeros(1, *self.size, dtype=torch.bool)
        inside = mask[:, top:bottom, left:right]
        inside[:] = self.decode(self.affinity[None], (inside.shape[1], inside.shape[2]))
        return mask
