"""Searches a grid of cells for the box that maximises the criterion of `box_criterion`.

The searches are chains of small steps that each depend on the last, so they run in NumPy: on a GPU,
every step would wait for the host.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vlc_mm.ops.box_criterion import LEAST_GAIN, column_sums, whole_boxes
from vlc_mm.ops.exact_search import best_boxes

_PUSHES = {'L': (1, 0, 0, 0), 'T': (0, 1, 0, 0), 'R': (0, 0, -1, 0), 'B': (0, 0, 0, -1)}
_CORNER_SIGNS = np.array([1.0, -1.0, -1.0, 1.0])


def push_rounds(values: Tensor, order: str, tightness: float) -> Iterator[np.ndarray]:
    """The boxes before each round of four pushes. The last round moves none."""
    integral = column_sums(values).cumsum_(2).numpy()
    count, rows, columns = integral.shape
    # The criterion times `tightness` orders boxes alike, in fewer steps. The floor avoids 0 / 0.
    flat, total = integral.ravel(), np.maximum(integral[:, -1, -1] / tightness, 1e-300)

    def placed(boxes: np.ndarray) -> np.ndarray:
        """The four corners in `flat`, the width and the height. A push adds to all six."""
        left, top, right, bottom = boxes.T
        corners = [y * columns + x for x in (left, right) for y in (top, bottom)]
        return np.array([*corners, right - left, bottom - top])

    def criterion(state: np.ndarray) -> np.ndarray:
        # A box with no area holds nothing, and so never gains.
        return _CORNER_SIGNS.dot(flat.take(state[:4])) / (state[4] * state[5] + total)

    firsts, state = np.arange(count) * rows * columns, placed(whole_boxes(values))
    state[:4] += firsts
    moves = [placed(np.tile(_PUSHES[edge], (count, 1))) for edge in order]
    best, moved = criterion(state), True
    while moved:
        top, left = np.divmod(state[0] - firsts, columns)
        yield np.array([left, top, left + state[4], top + state[5]]).T
        before = best
        for move in moves:
            candidates = state + move
            score = criterion(candidates)
            better = score > best * LEAST_GAIN
            state, best = np.where(better, candidates, state), np.where(better, score, best)
        # A box that failed four pushes in a row fails them again, so it can wait for the others.
        moved = bool((best > before).any())


def push(values: Tensor, order: str, tightness: float) -> Tensor:
    """Algorithm 1 on `values` `(N, rows, columns)`. Returns `(N, 4)` xyxy in cells."""
    boxes = deque(push_rounds(values, order, tightness), maxlen=1)[0]
    return torch.from_numpy(boxes.copy()).to(values.device)


def exact(values: Tensor, tightness: float) -> Tensor:
    """Like `push`, but the criterion's global maximum."""
    return best_boxes(values, tightness).to(values.device)
