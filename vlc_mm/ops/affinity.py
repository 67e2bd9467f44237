"""Token-patch affinities, and the targets that grounding trains them on (equations 7 and 8)."""

import torch
from torch import Tensor
from torch.nn import functional as F


def cosine_affinity(tokens: Tensor, patches: Tensor) -> Tensor:
    """Compute the cosine similarity of every text token with every patch.

    Args:
        tokens: The tokens' hidden states `(B, T, D)`.
        patches: The patches' hidden states `(B, P, D)`.

    Returns:
        Cosines `(B, T, P)` in -1..1. They are float32 or wider, even under autocast.
    """
    dtype = torch.promote_types(tokens.dtype, torch.float32)
    with torch.autocast(tokens.device.type, enabled=False):
        return F.normalize(tokens.to(dtype), dim=-1) @ F.normalize(patches.to(dtype), dim=-1).mT


def _compute_coverage(start: Tensor, end: Tensor, pixels: int, cells: int) -> Tensor:
    """Return the fraction `(N, cells)` of each cell of one axis that each interval covers."""
    edges = torch.arange(cells, device=start.device)
    start, end = start[:, None] * cells / pixels, end[:, None] * cells / pixels
    return (torch.minimum(end, edges + 1) - torch.maximum(start, edges)).clamp(min=0)


def overlap_targets(boxes: Tensor, image_size: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """Compute the fraction of each patch that lies inside each box.

    Args:
        boxes: `(N, 4)` xyxy, in the pixels of `image_size`.
        image_size: (height, width) of the image that the grid spans.
        grid: (rows, columns) of patches.

    Returns:
        Fractions `(N, rows, columns)` in 0..1.
    """
    left, top, right, bottom = boxes.unbind(-1)
    rows = _compute_coverage(top, bottom, image_size[0], grid[0])
    columns = _compute_coverage(left, right, image_size[1], grid[1])
    return rows[:, :, None] * columns[:, None, :]
