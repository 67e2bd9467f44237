"""PUSH, the paper's greedy search for a box (Algorithm 1).

It starts from the whole map, and pushes each edge inwards in turn, by one cell, wherever that
raises the criterion of `box_criterion`. Each small step depends on the last, so the search runs in
NumPy: on a GPU, every step would wait for the CPU.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vlc_mm.ops.box_criterion import MIN_GAIN, compute_column_sums, make_full_boxes

# What a push of each edge adds to an xyxy box.
EDGE_PUSHES = {'L': (1, 0, 0, 0), 'T': (0, 1, 0, 0), 'R': (0, 0, -1, 0), 'B': (0, 0, 0, -1)}
_CORNER_SIGNS = np.array([1.0, -1.0, -1.0, 1.0])


def iter_push_rounds(values: Tensor, order: str, tightness: float) -> Iterator[np.ndarray]:
    """Run PUSH on a batch of maps, and yield its progress. See `search_push` for the arguments.

    Yields:
        The `(N, 4)` xyxy boxes, in cells, before each round of four pushes. The last round moves
        no box, so the last item is the result.
    """
    integral = compute_column_sums(values).cumsum_(2).numpy()
    count, rows, columns = integral.shape
    flat_integral = integral.ravel()
    # The criterion times `tightness` orders boxes alike, in fewer steps. The floor avoids 0 / 0.
    total = np.maximum(integral[:, -1, -1] / tightness, 1e-300)

    def to_state(boxes: np.ndarray) -> np.ndarray:
        """Return `(6, N)`: the flat indices of the four corners, the width and the height.

        All six are linear in the box, so a push is one addition.
        """
        left, top, right, bottom = boxes.T
        corners = [y * columns + x for x in (left, right) for y in (top, bottom)]
        return np.array([*corners, right - left, bottom - top])

    def compute_scores(state: np.ndarray) -> np.ndarray:
        # A box with no area holds nothing, and so never gains.
        return _CORNER_SIGNS.dot(flat_integral.take(state[:4])) / (state[4] * state[5] + total)

    map_offsets = np.arange(count) * rows * columns
    state = to_state(make_full_boxes(values))
    state[:4] += map_offsets
    moves = [to_state(np.tile(EDGE_PUSHES[edge], (count, 1))) for edge in order]
    best = compute_scores(state)
    while True:
        top, left = np.divmod(state[0] - map_offsets, columns)
        yield np.array([left, top, left + state[4], top + state[5]]).T
        previous_best = best
        for move in moves:
            candidates = state + move
            scores = compute_scores(candidates)
            better = scores > best * MIN_GAIN
            state, best = np.where(better, candidates, state), np.where(better, scores, best)
        # A box that failed four pushes in a row fails them again, so it can wait for the others.
        if not (best > previous_best).any():
            return


def search_push(values: Tensor, order: str, tightness: float) -> Tensor:
    """Find a local maximum of the criterion on each map.

    Args:
        values: Non-negative maps `(N, rows, columns)`.
        order: The order of the edges within a round, such as 'TLBR'.
        tightness: The weight of a box's area in the criterion.

    Returns:
        `(N, 4)` int64 xyxy boxes in cells, on the CPU.
    """
    [boxes] = deque(iter_push_rounds(values, order, tightness), maxlen=1)
    return torch.from_numpy(boxes.copy())
