"""Cutting images into patches, and position tables over their grid."""

import torch
from torch import Tensor
from torch.nn import functional as F


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """`(B, C, H, W)` to `(B, rows, columns, values)`, in MAE's order: row, column, channel."""
    tiles = images.unflatten(2, (-1, patch_size)).unflatten(4, (-1, patch_size))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3)


def unpatchify(patches: Tensor, patch_size: int) -> Tensor:
    """The inverse of `patchify`."""
    tiles = patches.unflatten(3, (patch_size, patch_size, -1)).permute(0, 5, 1, 3, 2, 4)
    return tiles.flatten(4).flatten(2, 3)


def gather_rows(sequence: Tensor, index: Tensor) -> Tensor:
    """Rows `index` `(B, R)` of `sequence` `(B, L, D)`."""
    return sequence.gather(1, index[..., None].expand(-1, -1, sequence.shape[-1]))


def resize_positions(table: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Resize a `(rows, columns, D)` table bicubically.

    MAE reconstructs far better with its own table resized than with the sine-cosine one extended.
    """
    if table.shape[:2] == tuple(grid):
        return table
    planes = table.permute(2, 0, 1)[None].to(torch.promote_types(table.dtype, torch.float32))
    resized = F.interpolate(planes, size=tuple(grid), mode='bicubic', align_corners=False)
    return resized[0].permute(1, 2, 0).to(table.dtype)


def stretch_positions(table: Tensor, grid: tuple[int, ...], sizes: Tensor | None = None) -> Tensor:
    """ViLT's resizing of a `(rows, columns, D)` table: bilinear, from corner to corner.

    Given each image's unpadded (rows, columns) `(B, 2)`, it returns a padded table for each.
    """
    # Not new_tensor(), which would fix the image size of an exported graph.
    whole = torch.stack([table.new_full((1,), side) for side in grid], dim=1)
    extents = whole if sizes is None else sizes.to(table.dtype)
    weights = []
    for axis in (0, 1):
        stride = (table.shape[axis] - 1) / (extents[:, axis] - 1).clamp(min=1)
        places = torch.arange(grid[axis], device=table.device) * stride[:, None]
        distances = places[..., None] - torch.arange(table.shape[axis], device=table.device)
        weights.append((1 - distances.abs()).clamp(min=0))
    tables = torch.einsum('bri,ijd,bcj->brcd', weights[0], table, weights[1])
    return tables[0] if sizes is None else tables


def sincos_positions(grid: tuple[int, int], width: int) -> Tensor:
    """A `(rows, columns, width)` sine-cosine table, for a model that starts from no checkpoint."""
    bands = -(-width // 4)
    frequencies = 100.0 ** -(torch.arange(bands) / bands)
    row, column = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing='ij')
    angles = [axis[..., None] * frequencies for axis in (column, row)]
    waves = [wave(angle) for angle in angles for wave in (torch.sin, torch.cos)]
    return torch.cat(waves, dim=-1)[..., :width].contiguous()
