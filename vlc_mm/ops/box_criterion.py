"""The criterion that scores a box on a map (equation 10), and what its two searches share.

With S the sum of the map inside a box and C the map's total, the paper maximizes
S / (tightness * area + C - S). That orders boxes as S / (tightness * area + C) does (appendix C.4),
so PUSH and the exact search both compare the simpler form.
"""

import numpy as np
import torch
from torch import Tensor

# A box must beat another by this factor. Smaller gains are rounding errors of the integral image.
MIN_GAIN = 1 + 1e-12


def compute_column_sums(values: Tensor) -> Tensor:
    """Sum maps `(N, rows, columns)` down each column, which is half of an integral image.

    Returns:
        A float64 CPU tensor `(N, rows + 1, columns + 1)` whose first row and column are zero.
        Entry `[n, y, x]` is the sum of `values[n, :y, x - 1]`.
    """
    count, rows, columns = values.shape
    sums = torch.zeros(count, rows + 1, columns + 1, dtype=torch.float64, device='cpu')
    sums[:, 1:, 1:] = values
    return sums.cumsum_(1)


def make_full_boxes(values: Tensor) -> np.ndarray:
    """Return `(N, 4)` xyxy boxes, in cells, that cover all of each map `(N, rows, columns)`."""
    count, rows, columns = values.shape
    return np.tile(np.array([0, 0, columns, rows]), (count, 1))
