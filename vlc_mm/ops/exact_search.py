"""The exact search for the box that maximizes the criterion of `box_criterion`.

With S the sum inside a box and C the map's total, a box beats the best score so far exactly when
its *net sum*, S - best * tightness * area, exceeds best * C. Within one *band* of rows, the box
with the greatest net sum is a maximum subarray. Taking that box's score as the new best and
repeating is Dinkelbach's iteration. Branch and bound keeps the number of bands small: once a good
box is known, whole blocks of bands can be ruled out without searching them.

An *edge* is a line between cells, so a map of R rows has R + 1 horizontal edges. A set of n bands
is an integer array `(3, n)` whose rows are the map's index, the top edge and the bottom edge.
"""

import numpy as np
import torch
from torch import Tensor

from vlc_mm.ops.box_criterion import MIN_GAIN, compute_column_sums, make_full_boxes

_CHUNK_ELEMENTS = 2**15
_CHUNK_MAPS = 64
_COARSE_EDGES = 8
_BLOCK_SIZE = 3
# A box that reaches this fraction of the best score ties with it.
TIE_RATIO = 1 - 1e-10


def _list_bands(count: int, edges: np.ndarray, min_gap: int) -> np.ndarray:
    """List the bands of `count` maps between any two `edges` at least `min_gap` entries apart."""
    pairs = edges[np.array(np.triu_indices(len(edges), min_gap))]
    return np.vstack([np.arange(count).repeat(pairs.shape[1]), np.tile(pairs, count)])


def _shift_bands(bands: np.ndarray, shifts: np.ndarray, num_edges: int, min_gap: int) -> np.ndarray:
    """Apply every pair of `shifts` to each band's top and bottom, and keep the valid results."""
    moves = np.array(np.meshgrid([0], shifts, shifts)).reshape(3, 1, -1)
    bands = (bands[..., None] + moves).reshape(3, -1)
    _, top, bottom = bands
    return bands[:, (top >= 0) & (top + min_gap <= bottom) & (bottom < num_edges)]


def _split_bands(bands: np.ndarray, columns: int) -> list[np.ndarray]:
    """Split bands into one or more chunks, so that a chunk's `(n, columns)` arrays stay small."""
    size = max(1, _CHUNK_ELEMENTS // columns)
    return [bands[:, start : start + size] for start in range(0, max(1, bands.shape[1]), size)]


def _pool_edges(sums: np.ndarray, reduce: np.ufunc) -> np.ndarray:
    """Reduce `sums` `(N, edges, columns)` over blocks of edges. The last block may be short."""
    pooled = sums[:, ::_BLOCK_SIZE].copy()
    for offset in range(1, _BLOCK_SIZE):
        others = sums[:, offset::_BLOCK_SIZE]
        reduce(pooled[:, : others.shape[1]], others, out=pooled[:, : others.shape[1]])
    return pooled


class _Search:
    """The search on a batch of maps, which improves `boxes` `(N, 4)` and their scores `best`."""

    def __init__(self, values: Tensor, tightness: float) -> None:
        column_sums = compute_column_sums(values)
        self.column_sums = column_sums.numpy()
        self.integral = column_sums.cumsum(2).numpy()
        self.total = self.integral[:, -1, -1].copy()
        self.tightness = tightness
        self.boxes = make_full_boxes(values)
        self.best = self.total / (tightness * values.shape[1] * values.shape[2] + self.total)

    def find_initial_boxes(self) -> None:
        """Find a good box cheaply: on a coarse grid, and then in ever nearer bands."""
        count, num_edges, columns = self.integral.shape
        step, stride = (max(1, size // _COARSE_EDGES) for size in (num_edges, columns))
        self.improve(_list_bands(count, np.arange(0, num_edges, step), 1), stride)
        while step := step // 2:
            current = np.array([np.arange(count), self.boxes[:, 1], self.boxes[:, 3]])
            self.improve(_shift_bands(current, np.array([-step, 0, step]), num_edges, 1))

    def improve(self, bands: np.ndarray, stride: int = 1) -> np.ndarray:
        """Take the best box within `bands` where it beats the current one.

        Only left and right edges that are multiples of `stride` are tried.

        Returns:
            The bands that hold the best box, or one that ties with it.
        """
        integral = self.integral[..., ::stride]
        while True:
            previous_best = self.best.copy()
            chunks = _split_bands(bands, integral.shape[2])
            bands = np.hstack([self._improve_once(chunk, integral, stride) for chunk in chunks])
            if (self.best == previous_best).all():
                return bands

    def _improve_once(self, bands: np.ndarray, integral: np.ndarray, stride: int) -> np.ndarray:
        """Make one step of Dinkelbach's iteration, and return the bands that gained or tied."""
        maps, top, bottom = bands
        index = np.arange(len(maps))
        sums = integral[maps, bottom] - integral[maps, top]
        column_area = self.tightness * stride * (bottom - top)
        net = sums - np.outer(self.best[maps] * column_area, np.arange(sums.shape[1], dtype=float))
        # The maximum subarray ends where the running sum is furthest above its running minimum.
        lowest = np.minimum.accumulate(net, axis=1)
        right = (net - lowest).argmax(axis=1)
        left = (net == lowest[index, right, None]).argmax(axis=1)
        area = column_area * np.maximum(right - left, 1)
        scores = (sums[index, right] - sums[index, left]) / (area + self.total[maps])
        kept = bands[:, scores > self.best[maps] * TIE_RATIO]
        gained = np.flatnonzero(scores > self.best[maps] * MIN_GAIN)
        ranked = gained[np.argsort(-scores[gained], kind='stable')]
        winners = ranked[np.unique(maps[ranked], return_index=True)[1]]
        boxes = np.array([stride * left, top, stride * right, bottom]).T
        self.best[maps[winners]], self.boxes[maps[winners]] = scores[winners], boxes[winners]
        return kept

    def find_candidate_bands(self) -> np.ndarray:
        """Return the bands that could still tie or win. This overwrites `column_sums`.

        Level 0 of a pyramid holds each column's net sum above each edge. Each further level holds
        the maxima and minima of the level below over blocks of edges. From the top down, pairs of
        blocks are pruned, and those that remain are split.
        """
        count, num_edges, _ = self.column_sums.shape
        costs = np.outer(self.best * TIE_RATIO * self.tightness, np.arange(num_edges))
        self.column_sums[..., 1:] -= costs[..., None]
        maxima = minima = self.column_sums
        levels = [(maxima, minima)]
        while maxima.shape[1] > 2 * _BLOCK_SIZE:
            maxima, minima = _pool_edges(maxima, np.maximum), _pool_edges(minima, np.minimum)
            levels.append((maxima, minima))
        # A band's two edges must differ at level 0. Above it, they may lie in the same block.
        bands = _list_bands(count, np.arange(maxima.shape[1]), min_gap=int(len(levels) == 1))
        while len(levels) > 1:
            starts = self._prune(bands, *levels.pop()) * [[1], [_BLOCK_SIZE], [_BLOCK_SIZE]]
            num_edges = levels[-1][0].shape[1]
            bands = _shift_bands(starts, np.arange(_BLOCK_SIZE), num_edges, int(len(levels) == 1))
        return bands

    def _prune(self, blocks: np.ndarray, maxima: np.ndarray, minima: np.ndarray) -> np.ndarray:
        """Keep the pairs of blocks that could tie if each column chose its own edges in them."""
        kept = []
        for chunk in _split_bands(blocks, maxima.shape[2]):
            maps, top, bottom = chunk
            net = (maxima[maps, bottom] - minima[maps, top]).cumsum(axis=1)
            bound = (net - np.minimum.accumulate(net, axis=1)).max(axis=1)
            kept.append(chunk[:, bound > self.best[maps] * TIE_RATIO * self.total[maps]])
        return np.hstack(kept)

    def break_ties(self, tied: np.ndarray) -> None:
        """Among tied boxes, take the first top, bottom and right edge, and the last left one."""
        tied = tied[:, np.lexsort(tied[::-1])]
        maps, top, bottom = tied[:, np.unique(tied[0], return_index=True)[1]]
        min_score = self.best[maps] * TIE_RATIO
        xs = np.arange(self.integral.shape[2])
        net = self.integral[maps, bottom] - self.integral[maps, top]
        net -= np.outer(min_score * self.tightness * (bottom - top), xs)
        # Capped at what a tie needs, all tied boxes are equal, and argmax takes the first.
        cap = (min_score * self.total[maps])[:, None]
        right = np.minimum(net - np.minimum.accumulate(net, axis=1), cap).argmax(axis=1)
        gains = np.minimum(net[np.arange(len(maps)), right, None] - net, cap)
        left = xs[-1] - np.where(xs < right[:, None], gains, -np.inf)[:, ::-1].argmax(axis=1)
        self.boxes[maps] = np.array([left, top, right, bottom]).T


def search_exact(values: Tensor, tightness: float) -> Tensor:
    """Find the global maximum of the criterion on each map.

    Args:
        values: Non-negative maps `(N, rows, columns)`.
        tightness: The weight of a box's area in the criterion.

    Returns:
        `(N, 4)` int64 xyxy boxes in cells, on the CPU.
    """
    boxes = []
    for chunk in values.split(_CHUNK_MAPS):
        search = _Search(chunk, tightness)
        search.find_initial_boxes()
        search.break_ties(search.improve(search.find_candidate_bands()))
        boxes.append(search.boxes)
    return torch.from_numpy(np.concatenate(boxes))
