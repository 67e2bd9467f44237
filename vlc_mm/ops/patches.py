"""Cutting images into patches, and building and resizing position tables for their grid."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """Cut images `(B, C, H, W)` into flat patches `(B, rows, columns, patch_size ** 2 * C)`.

    A patch's values are in MAE's order: by pixel row, then pixel column, then channel.
    """
    tiles = images.unflatten(2, (-1, patch_size)).unflatten(4, (-1, patch_size))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3)


def unpatchify(patches: Tensor, patch_size: int) -> Tensor:
    """Join the output of `patchify` into images `(B, C, H, W)` again."""
    tiles = patches.unflatten(3, (patch_size, patch_size, -1)).permute(0, 5, 1, 3, 2, 4)
    return tiles.flatten(4).flatten(2, 3)


def to_feature_map(patches: Tensor, grid: tuple[int, int]) -> Tensor:
    """Reshape the hidden states `(B, P, D)` of patches to `(B, D, rows, columns)`."""
    return patches.mT.unflatten(2, grid)


def gather_rows(sequence: Tensor, index: Tensor) -> Tensor:
    """Return the rows `(B, R, D)` of `sequence` `(B, L, D)` at `index` `(B, R)`."""
    return sequence.gather(1, index[..., None].expand(-1, -1, sequence.shape[-1]))


def resize_positions(table: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Resize a position table `(rows, columns, D)` to `(*grid, D)`, bicubically.

    MAE reconstructs far better with its own table resized than with the sine-cosine one extended.
    """
    if table.shape[:2] == tuple(grid):
        return table
    planes = table.permute(2, 0, 1)[None].to(torch.promote_types(table.dtype, torch.float32))
    resized = F.interpolate(planes, size=tuple(grid), mode='bicubic', align_corners=False)
    return resized[0].permute(1, 2, 0).to(table.dtype)


def stretch_positions(table: Tensor, grid: tuple[int, ...], sizes: Tensor | None = None) -> Tensor:
    """Resize a position table as ViLT does: bilinearly, with the corners aligned.

    Args:
        table: `(rows, columns, D)`.
        grid: The (rows, columns) of the result.
        sizes: For a padded batch, each image's unpadded (rows, columns), `(B, 2)`. The table is
            then stretched over that top-left part of the grid.

    Returns:
        One table `(*grid, D)`, or with `sizes` a table for each image, `(B, *grid, D)`.
    """
    # Not new_tensor(), which would fix the image size of an exported graph.
    full_size = torch.stack([table.new_full((1,), side) for side in grid], dim=1)
    extents = full_size if sizes is None else sizes.to(table.dtype)
    weights = []
    for axis in (0, 1):
        stride = (table.shape[axis] - 1) / (extents[:, axis] - 1).clamp(min=1)
        sources = torch.arange(grid[axis], device=table.device) * stride[:, None]
        distances = sources[..., None] - torch.arange(table.shape[axis], device=table.device)
        weights.append((1 - distances.abs()).clamp(min=0))
    tables = torch.einsum('bri,ijd,bcj->brcd', weights[0], table, weights[1])
    return tables[0] if sizes is None else tables


def make_sincos_table(grid: tuple[int, int], width: int) -> Tensor:
    """Build a sine-cosine position table `(*grid, width)`, for a model with no checkpoint."""
    bands = math.ceil(width / 4)
    frequencies = 100.0 ** -(torch.arange(bands) / bands)
    row, column = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing='ij')
    angles = [axis[..., None] * frequencies for axis in (column, row)]
    waves = [wave(angle) for angle in angles for wave in (torch.sin, torch.cos)]
    return torch.cat(waves, dim=-1)[..., :width].contiguous()
