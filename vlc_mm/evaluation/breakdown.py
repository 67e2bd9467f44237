"""The numbers of a grounding report: scores by split and by difficulty, and the worst errors.

The measures of difficulty are those of the VLC paper's appendix F.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from vlc_mm.evaluation.saved_run import SavedRun
from vlc_mm.text.nouns import Parser

# The lower edge of each bin.
_CHUNK_EDGES = (0, 1, 2, 3, 4, 5)
_HEAD_EDGES = (0, 1, 2, 5, 10, 30, 100, 300, 1000)
_AREA_EDGES = (0, 1, 2, 5, 10, 15, 20, 30, 50)
_CONVEXITY_EDGES = (0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Scores:
    """The scores of `GroundingMetric` on `count` expressions, of which `num_masks` have a mask.

    The mask scores are None if no expression has one.
    """

    count: int
    box_accuracy: float
    num_masks: int
    mask_ciou: float | None
    mask_miou: float | None


@dataclass(frozen=True)
class Bin:
    """One bar of a chart: how many expressions it holds, and their mean score if there are any."""

    label: str
    count: int
    mean: float | None


@dataclass(frozen=True)
class Breakdown:
    """A score in each bin of one measure of difficulty, and over all the bins."""

    bins: list[Bin]
    overall: float


def compute_scores(run: SavedRun, rows: Sequence[int] | slice = slice(None)) -> Scores:
    """Compute the box and mask scores of the given rows of `run`, by default all of them."""
    hits, intersection, union = run.hits[rows], run.mask_intersection[rows], run.mask_union[rows]
    has_mask = ~np.isnan(union)
    ciou = miou = None
    if has_mask.any():
        ciou = float(np.nansum(intersection) / max(np.nansum(union), 1))
        miou = float(np.nanmean(run.mask_iou[rows]))
    return Scores(len(hits), float(hits.mean()), int(has_mask.sum()), ciou, miou)


def compute_split_scores(run: SavedRun) -> dict[str, Scores]:
    """Compute the scores of each split, in the order that the splits first appear."""
    by_split = defaultdict(list)
    for row, split in enumerate(run.splits):
        by_split[split].append(row)
    return {split: compute_scores(run, rows) for split, rows in by_split.items()}


def _label_integer_bins(edges: Sequence[int]) -> list[str]:
    labels = [f'{a}' if b == a + 1 else f'{a}\u2013{b - 1}' for a, b in pairwise(edges)]
    return [*labels, f'{edges[-1]}+']


def _label_real_bins(edges: Sequence[float], unit: str = '') -> list[str]:
    labels = [f'{low}\u2013{high}{unit}' for low, high in pairwise(edges[1:])]
    return [f'<{edges[1]}{unit}', *labels, f'≥{edges[-1]}{unit}']


def _average_in_bins(
    keys: ArrayLike, values: np.ndarray, edges: Sequence[float], labels: list[str]
) -> Breakdown:
    """Average `values` in the bins that `keys` fall in, dropping the empty bins at either end."""
    indices, bins = np.digitize(np.asarray(keys), edges[1:]), []
    for index in range(indices.min(), indices.max() + 1):
        members = values[indices == index]
        bins.append(Bin(labels[index], len(members), members.mean() if len(members) else None))
    return Breakdown(bins, float(values.mean()))


def compute_breakdowns(run: SavedRun, parser: Parser) -> dict[str, Breakdown]:
    """Break the scores down by what makes an expression hard.

    Args:
        run: The predictions.
        parser: Finds each expression's noun chunks and head noun.

    Returns:
        Box accuracy by the number of noun chunks (`chunks`), by how often the head noun occurs in
        the run (`heads`), and by the percentage of the image that the true box covers (`area`).
        If there are masks, also their mean IoU by the true mask's convexity (`convexity`).
    """
    parses = parser.parse(run.texts)
    chunks = [len(parse.chunks) for parse in parses]
    head_counts = Counter(parse.head for parse in parses if parse.head)
    frequencies = [head_counts[parse.head] if parse.head else 0 for parse in parses]
    head_labels = ['no head', *_label_integer_bins(_HEAD_EDGES[1:])]
    box_sizes = run.gt_boxes[:, 2:] - run.gt_boxes[:, :2]
    areas = 100 * box_sizes.prod(axis=1) / run.image_sizes.prod(axis=1)
    breakdowns = dict(
        chunks=_average_in_bins(chunks, run.hits, _CHUNK_EDGES, _label_integer_bins(_CHUNK_EDGES)),
        heads=_average_in_bins(frequencies, run.hits, _HEAD_EDGES, head_labels),
        area=_average_in_bins(areas, run.hits, _AREA_EDGES, _label_real_bins(_AREA_EDGES, '%')),
    )
    if (has_mask := ~np.isnan(run.convexity)).any():
        convexity, iou = run.convexity[has_mask], run.mask_iou[has_mask]
        labels = _label_real_bins(_CONVEXITY_EDGES)
        breakdowns['convexity'] = _average_in_bins(convexity, iou, _CONVEXITY_EDGES, labels)
    return breakdowns


def find_worst_errors(run: SavedRun, count: int) -> list[int]:
    """Return the rows of up to `count` wrong boxes, lowest IoU first and then most confident.

    An image is chosen a second time only after every image with an error has been chosen once.
    """
    order = np.lexsort((-run.confidence, run.box_iou))
    errors = order[~run.hits[order]].tolist()
    errors_so_far: Counter[str] = Counter()
    ranks_in_image = []
    for row in errors:
        errors_so_far[run.image_paths[row]] += 1
        ranks_in_image.append(errors_so_far[run.image_paths[row]])
    return [errors[index] for index in sorted(np.argsort(ranks_in_image, kind='stable')[:count])]
