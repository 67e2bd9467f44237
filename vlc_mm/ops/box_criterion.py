"""What the searches for the paper's criterion (equation 10) share.

With S the sum inside a box and C the total, the criterion S / (tightness * area + C - S) rises and
falls with S / (tightness * area + C) (appendix C.4), which is what the searches compare.
"""

import numpy as np
import torch
from torch import Tensor

# Smaller relative gains are rounding errors of the integral image.
LEAST_GAIN = 1 + 1e-12


def column_sums(values: Tensor) -> Tensor:
    """`(N, rows + 1, columns + 1)` on the host: what lies above each edge, after a zero column."""
    count, rows, columns = values.shape
    sums = torch.zeros(count, rows + 1, columns + 1, dtype=torch.float64, device='cpu')
    sums[:, 1:, 1:] = values
    return sums.cumsum_(1)


def whole_boxes(values: Tensor) -> np.ndarray:
    count, rows, columns = values.shape
    return np.tile(np.array([0, 0, columns, rows]), (count, 1))
