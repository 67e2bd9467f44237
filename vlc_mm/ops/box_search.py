"""Searches for the box that maximises the paper's criterion (equation 10) on a grid of cells.

With S the sum inside a box and C the total, the criterion S / (tightness * area + C - S) rises and
falls with S / (tightness * area + C) (appendix C.4), which is what both searches compare.
"""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

_PUSHES = {'L': (1, 0, 0, 0), 'T': (0, 1, 0, 0), 'R': (0, 0, -1, 0), 'B': (0, 0, 0, -1)}
_ELEMENTS_AT_ONCE = 2**21
# Smaller relative gains are rounding errors of the integral image.
_LEAST_GAIN = 1 + 1e-12


def _integral(values: Tensor) -> Tensor:
    return F.pad(values.double().cumsum(1).cumsum(2), (1, 0, 1, 0))


def _whole(values: Tensor) -> Tensor:
    count, rows, columns = values.shape
    return torch.tensor([0, 0, columns, rows], device=values.device).repeat(count, 1)


def _criterion(integral: Tensor, boxes: Tensor, tightness: float) -> Tensor:
    left, top, right, bottom = boxes.unbind(1)
    maps = torch.arange(len(boxes), device=boxes.device)
    inside = (integral[maps, bottom, right] - integral[maps, top, right]) - (
        integral[maps, bottom, left] - integral[maps, top, left]
    )
    area = ((right - left) * (bottom - top)).double()
    return torch.where(area > 0, inside / (tightness * area + integral[:, -1, -1]), -1.0)


def push_rounds(values: Tensor, order: str, tightness: float) -> Iterator[Tensor]:
    """The boxes before each round of four pushes. The last round moves none."""
    integral, boxes = _integral(values), _whole(values)
    best = _criterion(integral, boxes, tightness)
    moves = torch.tensor([_PUSHES[edge] for edge in order], device=values.device)
    while True:
        start = boxes
        yield start
        for move in moves:
            candidates = boxes + move
            score = _criterion(integral, candidates, tightness)
            better = score > best * _LEAST_GAIN
            boxes = torch.where(better[:, None], candidates, boxes)
            best = torch.where(better, score, best)
        # A box that failed four pushes in a row fails them again, so it can wait for the others.
        if torch.equal(boxes, start):
            return


def push(values: Tensor, order: str, tightness: float) -> Tensor:
    """Algorithm 1 on `values` `(N, rows, columns)`. Returns `(N, 4)` xyxy in cells."""
    return deque(push_rounds(values, order, tightness), maxlen=1)[0]


def _maximum_sum_boxes(integral: Tensor, cost: Tensor) -> Tensor:
    """The boxes that maximise (sum inside - `cost` * area), by one sweep of each band of rows."""
    count, rows, columns = integral.shape
    device = integral.device
    areas = torch.outer(torch.arange(rows, device=device), torch.arange(columns, device=device))
    net = integral - cost[:, None, None] * areas
    maps = torch.arange(count, device=device)
    best = net.new_full((count,), -torch.inf)
    boxes = torch.zeros(count, 4, dtype=torch.long, device=device)
    bands = torch.triu_indices(rows, rows, 1, device=device)
    for top, bottom in bands.split(max(1, _ELEMENTS_AT_ONCE // (count * columns)), dim=1):
        prefix = net[:, bottom] - net[:, top]
        lowest, left = prefix[..., :-1].cummin(dim=2)
        gain, where = (prefix[..., 1:] - lowest).flatten(1).max(dim=1)
        band, last = where // (columns - 1), where % (columns - 1)
        found = torch.stack([left[maps, band, last], top[band], last + 1, bottom[band]], dim=1)
        boxes = torch.where((gain > best)[:, None], found, boxes)
        best = torch.maximum(gain, best)
    return boxes


def exact(values: Tensor, tightness: float) -> Tensor:
    """The criterion's global maximum, by Dinkelbach's iteration. Shapes as in `push`."""
    integral, boxes = _integral(values), _whole(values)
    best = _criterion(integral, boxes, tightness)
    rising = torch.arange(len(values), device=values.device)
    while len(rising):
        remaining = integral[rising]
        candidates = _maximum_sum_boxes(remaining, best[rising] * tightness)
        score = _criterion(remaining, candidates, tightness)
        better = score > best[rising] * _LEAST_GAIN
        rising = rising[better]
        boxes[rising], best[rising] = candidates[better], score[better]
    return boxes
