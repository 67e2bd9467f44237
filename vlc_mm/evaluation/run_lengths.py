"""Measures masks by their runs, since bitmaps of a whole test set would take minutes."""

from dataclasses import dataclass

import cv2
import numpy as np
from pycocotools import mask as coco_mask

_FARTHEST_VERTEX = 1e6


def _unpack(counts: str | bytes) -> np.ndarray:
    """COCO's compressed counts. pycocotools does not expose them, and trusts damaged ones."""
    packed = counts.encode() if isinstance(counts, str) else counts
    digits = np.frombuffer(packed, np.uint8).astype(np.int64) - 48
    if not len(digits) or digits.min() < 0 or digits.max() > 63 or digits[-1] > 31:
        raise ValueError("a mask's counts are damaged")
    # A number is signed, in base 32, lowest digit first. The sixth bit says that it goes on.
    lasts = np.flatnonzero(digits < 32)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    places = np.arange(len(digits)) - np.repeat(firsts, lasts - firsts + 1)
    values = digits & 31
    values[lasts] -= 2 * (values[lasts] & 16)
    lengths = np.add.reduceat(values << 5 * places, firsts)
    # From the fourth on, a number is the difference from the last run of its kind.
    lengths[1::2] = lengths[1::2].cumsum()
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths


def _rasterise(polygons: list, size: tuple[int, int]) -> dict:
    for polygon in polygons:
        if len(polygon) < 6 or len(polygon) % 2:
            raise ValueError('a polygon is not three or more x, y pairs')
        if not np.abs(np.array(polygon, dtype=float)).max() < _FARTHEST_VERTEX:
            raise ValueError("a polygon's vertex is not a number, or is nowhere near the photo")
    return coco_mask.merge(coco_mask.frPyObjects(polygons, *size))


@dataclass(frozen=True)
class Runs:
    """Stretches of a mask's pixels, which are numbered down each column in turn."""

    starts: np.ndarray
    ends: np.ndarray
    height: int

    @classmethod
    def of(cls, mask: list | dict, size: tuple[int, int]) -> 'Runs':
        """From polygons or a run-length encoding. A damaged one raises `ValueError`."""
        encoded = _rasterise(mask, size) if isinstance(mask, list) else mask
        if tuple(encoded['size']) != size:
            raise ValueError(f'a mask has the size {encoded["size"]}, and the photo {[*size]}')
        counts = encoded['counts']
        lengths = np.array(counts, np.int64) if isinstance(counts, list) else _unpack(counts)
        if lengths.sum() != size[0] * size[1] or lengths.min() < 0:
            raise ValueError("a mask's counts do not add up to its size")
        edges = lengths.cumsum()
        starts, ends = edges[:-1:2], edges[1::2]
        filled = ends > starts
        return cls(starts[filled], ends[filled], size[0])

    @property
    def area(self) -> int:
        return int((self.ends - self.starts).sum())

    def shared_area(self, other: 'Runs') -> int:
        if not len(self.starts):
            return 0
        totals = (self.ends - self.starts).cumsum()

        def before(pixels: np.ndarray) -> int:
            run = np.maximum(np.searchsorted(self.starts, pixels) - 1, 0)
            return int(np.maximum(totals[run] - np.maximum(self.ends[run] - pixels, 0), 0).sum())

        return before(other.ends) - before(other.starts)

    def convexity(self) -> float:
        """The mask's pixels over the pixels in its convex hull; NaN for an empty mask."""
        if not len(self.starts):
            return float('nan')
        first, last = self.starts // self.height, (self.ends - 1) // self.height
        wraps = last > first
        # A run that wraps reaches the bottom and top of the photo at these column boundaries.
        tops = np.concatenate([first[wraps] + 1, last[wraps]]) * self.height
        pixels = np.concatenate([self.starts, self.ends - 1, tops, tops - 1])
        points = np.stack(np.divmod(pixels, self.height), axis=1).astype(np.int32)
        hull = cv2.convexHull(points).reshape(-1, 2)
        sides = hull - np.concatenate([hull[1:], hull[:1]])
        # Pick's theorem counts whole pixels, so a small disc's steps are not taken for dents.
        on_outline = np.gcd(sides[:, 0], sides[:, 1]).sum()
        return float(self.area / (cv2.contourArea(hull) + on_outline / 2 + 1))
