"""Affinities between tokens and patches, and their targets (equations 7 and 8)."""

import torch
from torch import Tensor
from torch.nn import functional as F


def cosine_affinity(tokens: Tensor, patches: Tensor) -> Tensor:
    """Cosines `(B, T, P)` of `tokens` `(B, T, D)` with `patches` `(B, P, D)`, in fp32 or better."""
    dtype = torch.promote_types(tokens.dtype, torch.float32)
    with torch.autocast(tokens.device.type, enabled=False):
        return F.normalize(tokens.to(dtype), dim=-1) @ F.normalize(patches.to(dtype), dim=-1).mT


def overlap_targets(boxes: Tensor, image_size: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """The share of each patch that lies inside each box, `(N, rows, columns)` in 0..1.

    Args:
        boxes: `(N, 4)` xyxy, in the pixels of `image_size`.
        image_size: (height, width) of the image that the grid spans.
        grid: (rows, columns) of patches.
    """

    def covered(start: Tensor, end: Tensor, pixels: int, cells: int) -> Tensor:
        edges = torch.arange(cells, device=boxes.device)
        start, end = start[:, None] * cells / pixels, end[:, None] * cells / pixels
        return (torch.minimum(end, edges + 1) - torch.maximum(start, edges)).clamp(min=0)

    left, top, right, bottom = boxes.unbind(-1)
    rows = covered(top, bottom, image_size[0], grid[0])
    columns = covered(left, right, image_size[1], grid[1])
    return rows[:, :, None] * columns[:, None, :]
