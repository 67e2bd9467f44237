"""Decoding an affinity map into any number of objects, each with a box, a score and a mask.

The map is turned into the probability that a pixel belongs to an object. Every peak that a valley
separates from all higher ones is an object, and its height is the score. The exact search then
finds the object's box in the region around that peak.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from vlc_mm.errors import InputError, require_at_least, require_fraction
from vlc_mm.ops.decoding import check_image_size, compute_active_values, compute_search_grid
from vlc_mm.ops.exact_search import search_exact

DEFAULT_MIN_SCORE = 0.5
DEFAULT_VALLEY = 0.8
MAX_BOXES = 100
# An object reaches as far as the map stays above this fraction of its peak.
_OUTLINE_LEVEL = 0.5
# Lower peaks are noise, and would take most of the time. A map's highest peak counts anyway.
_LOWEST_PEAK = 0.02


class Detections(NamedTuple):
    """The objects in one map, best first.

    Attributes:
        boxes: `(K, 4)` float32 xyxy boxes in pixels.
        scores: `(K,)` float32 probabilities.
    """

    boxes: Tensor
    scores: Tensor


def _find_connected(mask: np.ndarray, cell: tuple) -> np.ndarray:
    """Return the connected part of a boolean `mask` that holds `cell`."""
    labels, _ = ndimage.label(mask)
    return labels == labels[cell]


def _find_peaks(values: np.ndarray, valley: float) -> tuple[list[tuple], np.ndarray]:
    """Find the peaks from which every path to a higher one drops below `valley` of their height.

    Returns:
        Their (row, column), highest first. And a map in which the cells at the top of peak i hold
        i, and all others -1.
    """
    peaks: list[tuple] = []
    summits, unvisited = np.full(values.shape, -1), values.copy()
    while len(peaks) < MAX_BOXES:
        cell = np.unravel_index(unvisited.argmax(), values.shape)
        if peaks and unvisited[cell] < _LOWEST_PEAK:
            break
        summit = _find_connected(values >= valley * values[cell], cell)
        if (unvisited[summit] >= 0).all():  # Otherwise it is the slope of a higher peak.
            summits[summit] = len(peaks)
            peaks.append(cell)
        unvisited[summit] = -1
    return peaks, summits


def _isolate_objects(values: np.ndarray, valley: float) -> tuple[np.ndarray, np.ndarray]:
    """Split a map into one map for each object `(K, rows, columns)`, and their peaks `(K,)`."""
    peaks, summits = _find_peaks(values, valley)
    nearest = ndimage.distance_transform_edt(
        summits < 0, return_distances=False, return_indices=True
    )
    owners = summits[tuple(nearest)]
    heights = np.array([values[peak] for peak in peaks])
    regions = [
        _find_connected((owners == index) & (values >= _OUTLINE_LEVEL * values[peak]), peak)
        for index, peak in enumerate(peaks)
    ]
    # Scaled to a peak of 1, a faint object gets the same box as a clear one.
    return np.stack(regions) * values / heights.clip(min=1e-30)[:, None, None], heights


def decode_instances(
    affinity: Tensor,
    image_size: tuple[int, int],
    min_score: float = DEFAULT_MIN_SCORE,
    max_boxes: int = MAX_BOXES,
    *,
    step: float = 4,
    tightness: float = 1.0,
    valley: float = DEFAULT_VALLEY,
) -> list[Detections]:
    """Find every object in each affinity map. A map may contain no object.

    `sigmoid(2 * cosine)` is taken as the probability that a pixel belongs to an object. Then:

    1. A peak counts as an object if every path to a higher peak drops below `valley` times the
       peak's height. The height is the object's score.
    2. Each pixel is assigned to the nearest peak. The object's region extends as far as the map
       stays above half of the peak's height.
    3. The exact search of `decode_boxes` finds the box in each region.

    Overlapping objects of one kind usually form a single peak, and get a single box. An object
    smaller than about two patches gets a loose box or none.

    Args:
        affinity: Cosine maps `(N, rows, columns)`. Each map covers the whole image. If the model
            has a learned scale, multiply its maps by `model.head.gain` first.
        image_size: The image's (height, width) in pixels.
        min_score: Drop the objects that score below this threshold. The other boxes do not change.
        max_boxes: Keep at most this many objects in a map. The upper limit is 100.
        step: The distance in pixels between candidate edges.
        tightness: The weight of a box's area in the criterion. Values above 1 give smaller boxes.
        valley: The fraction in step 1, at least 0.5 and less than 1. Higher values separate
            touching objects more often, but also split a single object more often.

    Returns:
        One `(boxes, scores)` pair for each map, best object first, on the device of `affinity`.
            `boxes` is `(K, 4)` as (x1, y1, x2, y2) in pixels, and `scores` is `(K,)`.

    Raises:
        InputError: If an option is invalid, or a map is malformed or not finite.
    """
    check_image_size(image_size)
    require_fraction('min_score', min_score, closed=True)
    require_at_least('max_boxes', max_boxes, 1)
    if step <= 0 or tightness <= 0:
        raise InputError(f'step is {step} and tightness is {tightness}. Both must be positive.')
    if not _OUTLINE_LEVEL <= valley < 1:
        raise InputError(f'valley is {valley}. Give a number from {_OUTLINE_LEVEL} to below 1.')
    grids = compute_search_grid(affinity, image_size, step, 'sigmoid')
    if not len(grids):
        return []
    objects, scores = [], []
    for values in grids.numpy():
        maps, heights = _isolate_objects(values, valley)
        count = min(max_boxes, int((heights >= min_score).sum()))
        objects.append(torch.from_numpy(maps[:count]))
        scores.append(torch.from_numpy(heights[:count]))
    stacked = torch.cat(objects)
    cells = search_exact(stacked, tightness) if len(stacked) else stacked.new_zeros(0, 4)
    (height, width), (rows, columns) = image_size, grids.shape[1:]
    boxes = cells * grids.new_tensor([width, height] * 2) / grids.new_tensor([columns, rows] * 2)
    return [
        Detections(map_boxes.to(affinity.device), map_scores.to(affinity.device))
        for map_boxes, map_scores in zip(boxes.split(list(map(len, scores))), scores, strict=True)
    ]


def decode_instance_masks(affinity: Tensor, boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    """Find each object's pixels: those in its box where the map reaches half the box's maximum.

    Args:
        affinity: One map `(rows, columns)`, as `decode_instances` took it.
        boxes: `(K, 4)` xyxy boxes that it returned for this map.
        image_size: (height, width) in pixels.

    Returns:
        Boolean masks `(K, height, width)`. A pixel in several belongs to the smallest box alone.
    """
    check_image_size(image_size)
    [values] = compute_active_values(affinity[None], image_size, 'sigmoid')
    owners = torch.full_like(values, -1, dtype=torch.int16)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
    for index in areas.argsort(descending=True).tolist():
        left, top = boxes[index, :2].floor().long().clamp(min=0).tolist()
        right, bottom = boxes[index, 2:].ceil().long().tolist()
        if (inside := values[top:bottom, left:right]).numel():
            owners[top:bottom, left:right][inside >= _OUTLINE_LEVEL * inside.max()] = index
    return owners == torch.arange(len(boxes), device=owners.device).view(-1, 1, 1)
