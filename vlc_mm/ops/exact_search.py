"""The global maximum of the criterion of `box_criterion`, by branch and bound over bands of rows.

A box beats the best so far just where its net sum, S - best * tightness * area, exceeds best * C.
In one band, the greatest net sum is a maximum subarray; taking its box and repeating is
Dinkelbach's iteration. A good first box lets whole blocks of bands be ruled out unseen.

Bands are `(3, n)` arrays of a map, a top edge and a bottom edge.
"""

import numpy as np
import torch
from torch import Tensor

from vlc_mm.ops.box_criterion import LEAST_GAIN, column_sums, whole_boxes

_ELEMENTS_AT_ONCE = 2**15
_MAPS_AT_ONCE = 64
_COARSE_EDGES = 8
_BLOCK = 3
# A box within this share of the best score ties with it.
TIE = 1 - 1e-10


def _every_band(count: int, edges: np.ndarray, gap: int) -> np.ndarray:
    pairs = edges[np.array(np.triu_indices(len(edges), gap))]
    return np.vstack([np.arange(count).repeat(pairs.shape[1]), np.tile(pairs, count)])


def _shifted(bands: np.ndarray, shifts: np.ndarray, edges: int, gap: int) -> np.ndarray:
    """Each band with each shift of its top and of its bottom, as far as the grid allows."""
    moves = np.array(np.meshgrid([0], shifts, shifts)).reshape(3, 1, -1)
    _, top, bottom = bands = (bands[..., None] + moves).reshape(3, -1)
    return bands[:, (top >= 0) & (top + gap <= bottom) & (bottom < edges)]


def _parts(bands: np.ndarray, columns: int) -> list[np.ndarray]:
    size = max(1, _ELEMENTS_AT_ONCE // columns)
    return [bands[:, start : start + size] for start in range(0, max(1, bands.shape[1]), size)]


def _by_block(edges: np.ndarray, choose: np.ufunc) -> np.ndarray:
    chosen = edges[:, ::_BLOCK].copy()
    for others in (edges[:, start::_BLOCK] for start in range(1, _BLOCK)):
        choose(chosen[:, : others.shape[1]], others, out=chosen[:, : others.shape[1]])
    return chosen


class _Search:
    def __init__(self, values: Tensor, tightness: float) -> None:
        above = column_sums(values)
        self.above, self.integral = above.numpy(), above.cumsum(2).numpy()
        self.tightness, self.total = tightness, self.integral[:, -1, -1].copy()
        self.boxes = whole_boxes(values)
        self.best = self.total / (tightness * values.shape[1] * values.shape[2] + self.total)

    def improve(self, bands: np.ndarray, stride: int = 1) -> np.ndarray:
        """Take the best box of `bands` whose sides are multiples of `stride`, if it gains.

        Returns the bands that hold the best box, or one that ties with it.
        """
        integral = self.integral[..., ::stride]
        while True:
            before, parts = self.best.copy(), _parts(bands, integral.shape[2])
            bands = np.concatenate([self._sweep(part, integral, stride) for part in parts], axis=1)
            if (self.best == before).all():
                return bands

    def _sweep(self, bands: np.ndarray, integral: np.ndarray, stride: int) -> np.ndarray:
        """One step of the iteration. Returns the bands that did not fall short."""
        maps, top, bottom = bands
        sums, each = integral[maps, bottom] - integral[maps, top], np.arange(len(maps))
        column_area = self.tightness * stride * (bottom - top)
        net = sums - np.outer(self.best[maps] * column_area, np.arange(sums.shape[1], dtype=float))
        lowest = np.minimum.accumulate(net, axis=1)
        right = (net - lowest).argmax(axis=1)
        left = (net == lowest[each, right, None]).argmax(axis=1)
        area = column_area * np.maximum(right - left, 1)
        score = (sums[each, right] - sums[each, left]) / (area + self.total[maps])
        kept = bands[:, score > self.best[maps] * TIE]
        gained = np.flatnonzero(score > self.best[maps] * LEAST_GAIN)
        ranked = gained[np.argsort(-score[gained], kind='stable')]
        winners = ranked[np.unique(maps[ranked], return_index=True)[1]]
        self.best[maps[winners]] = score[winners]
        self.boxes[maps[winners]] = np.array([stride * left, top, stride * right, bottom]).T[
            winners
        ]
        return kept

    def settle(self, tied: np.ndarray) -> None:
        """Of equal boxes, take the one with the first top, bottom and right, and the last left."""
        tied = tied[:, np.lexsort(tied[::-1])]
        maps, top, bottom = tied[:, np.unique(tied[0], return_index=True)[1]]
        least, xs = self.best[maps] * TIE, np.arange(self.integral.shape[2])
        net = self.integral[maps, bottom] - self.integral[maps, top]
        net -= np.outer(least * self.tightness * (bottom - top), xs)
        enough = (least * self.total[maps])[:, None]
        right = np.minimum(net - np.minimum.accumulate(net, axis=1), enough).argmax(axis=1)
        gains = np.minimum(net[np.arange(len(maps)), right, None] - net, enough)
        left = xs[-1] - np.where(xs < right[:, None], gains, -np.inf)[:, ::-1].argmax(axis=1)
        self.boxes[maps] = np.array([left, top, right, bottom]).T

    def guess(self) -> None:
        """The best box on a coarse grid, and then in ever nearer bands."""
        count, edges, columns = self.integral.shape
        step, stride = (max(1, size // _COARSE_EDGES) for size in (edges, columns))
        self.improve(_every_band(count, np.arange(0, edges, step), 1), stride)
        while step := step // 2:
            found = np.array([np.arange(count), self.boxes[:, 1], self.boxes[:, 3]])
            self.improve(_shifted(found, np.array([-step, 0, step]), edges, 1))

    def _promising(self, blocks: np.ndarray, most: np.ndarray, least: np.ndarray) -> np.ndarray:
        """Those that could tie if each column might choose its own two edges in the blocks."""
        kept = []
        for part in _parts(blocks, most.shape[2]):
            maps, top, bottom = part
            net = (most[maps, bottom] - least[maps, top]).cumsum(axis=1)
            bound = (net - np.minimum.accumulate(net, axis=1)).max(axis=1)
            kept.append(part[:, bound > self.best[maps] * TIE * self.total[maps]])
        return np.concatenate(kept, axis=1)

    def rivals(self) -> np.ndarray:
        """The bands that no bound rules out."""
        count, edges, _ = self.above.shape
        costs = np.outer(self.best * TIE * self.tightness, np.arange(edges))
        self.above[..., 1:] -= costs[..., None]
        levels = [(self.above, self.above)]
        while (most := levels[-1][0]).shape[1] > 2 * _BLOCK:
            levels.append((_by_block(most, np.maximum), _by_block(levels[-1][1], np.minimum)))
        bands = _every_band(count, np.arange(most.shape[1]), int(len(levels) == 1))
        while len(levels) > 1:
            firsts = self._promising(bands, *levels.pop()) * [[1], [_BLOCK], [_BLOCK]]
            bands = _shifted(firsts, np.arange(_BLOCK), levels[-1][0].shape[1], len(levels) == 1)
        return bands


def best_boxes(values: Tensor, tightness: float) -> Tensor:
    """`(N, 4)` xyxy in cells, on the host, for `values` `(N, rows, columns)`."""
    found = []
    for part in values.split(_MAPS_AT_ONCE):
        search = _Search(part, tightness)
        search.guess()
        search.settle(search.improve(search.rivals()))
        found.append(search.boxes)
    return torch.from_numpy(np.concatenate(found))
