"""Windows for the second, zoomed-in pass. Boxes here are xyxy in fractions of the image."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


def windows_around(boxes: Tensor, factor: float) -> Tensor:
    """Windows of the image's shape that span `factor` times each box, shifted to stay inside."""
    sides = ((boxes[:, 2:] - boxes[:, :2]).amax(dim=1, keepdim=True) * factor).clamp(max=1)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    origins = torch.minimum((centres - sides / 2).clamp(min=0), 1 - sides)
    return torch.cat([origins, origins + sides], dim=1)


def crop_windows(images: Tensor, windows: Tensor) -> Tensor:
    """Each image's window, enlarged to the size of the image."""
    scale = torch.diag_embed(windows[:, 2:] - windows[:, :2])
    shift = windows[:, :2] + windows[:, 2:] - 1
    with torch.autocast(images.device.type, enabled=False):
        transform = torch.cat([scale, shift[..., None]], dim=2).to(images.dtype)
        grid = F.affine_grid(transform, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode='border', align_corners=False)


class LazyMask(NamedTuple):
    """A map that spans `window`, in pixels, of an image of `size`: far smaller than its mask."""

    affinity: Tensor
    window: Sequence[float]
    size: tuple[int, int]
    decode: Callable[[Tensor, tuple[int, int]], Tensor]

    def mask(self) -> Tensor:
        """Booleans `(1, height, width)`."""
        left, top = map(math.floor, self.window[:2])
        right, bottom = map(math.ceil, self.window[2:])
        mask = self.affinity.new_zeros(1, *self.size, dtype=torch.bool)
        inside = mask[:, top:bottom, left:right]
        inside[:] = self.decode(self.affinity[None], (inside.shape[1], inside.shape[2]))
        return mask
