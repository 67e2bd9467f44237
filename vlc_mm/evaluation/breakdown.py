"""The numbers of a grounding report: scores by split and by difficulty.

The measures of difficulty are those of the VLC paper's appendix F.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from vlc_mm.evaluation.instances import compute_ap, compute_f1, compute_presence_auc
from vlc_mm.evaluation.phrases import compute_phrase_recall
from vlc_mm.evaluation.saved_run import SavedRun
from vlc_mm.evaluation.verdicts import Verdict
from vlc_mm.text.nouns import Parser

# The lower edge of each bin.
_OBJECT_EDGES = (0, 1, 2, 3, 4, 5, 10)
_CHUNK_EDGES = (0, 1, 2, 3, 4, 5)
_HEAD_EDGES = (0, 1, 2, 5, 10, 30, 100, 300, 1000)
_AREA_EDGES = (0, 1, 2, 5, 10, 15, 20, 30, 50)
_CONVEXITY_EDGES = (0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Bin:
    """One bar of a chart: the number of texts in it, and their mean score if there are any."""

    label: str
    count: int
    mean: float | None


@dataclass(frozen=True)
class Breakdown:
    """A score in each bin of one measure of difficulty, and over all the bins."""

    bins: list[Bin]
    overall: float


def compute_scores(run: SavedRun, rows: Sequence[int] | None = None) -> dict[str, float]:
    """Compute the scores that `GroundingMetric()` gives to some rows of `run`, by default all."""
    rows = list(range(len(run.texts)) if rows is None else rows)
    scores = {}
    if (is_single := run.num_boxes[rows] == 1).any():
        scores['box_accuracy'] = float(run.hits[rows][is_single].mean())
    intersection, union = run.mask_intersection[rows], run.mask_union[rows]
    if not np.isnan(union).all():
        scores['mask_ciou'] = float(np.nansum(intersection) / max(np.nansum(union), 1))
        scores['mask_miou'] = float(np.nanmean(run.mask_iou[rows]))
    texts = [text for row in rows if (text := run.instances[row]) is not None]
    if not run.is_single_box:
        scores |= compute_f1(texts) | compute_presence_auc(texts)
        scores |= compute_phrase_recall([phrase for row in rows for phrase in run.phrases[row]])
    return scores | compute_ap(texts)


def group_by_split(run: SavedRun) -> dict[str, list[int]]:
    """Return the rows of each split, in the order that the splits first appear."""
    by_split = defaultdict(list)
    for row, split in enumerate(run.splits):
        by_split[split].append(row)
    return by_split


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


def _break_down_box_accuracy(run: SavedRun, parser: Parser) -> dict[str, Breakdown]:
    rows = np.flatnonzero(run.num_boxes == 1)
    if not len(rows):
        return {}
    hits, parses = run.hits[rows], parser.parse([run.texts[row] for row in rows])
    chunks = [len(parse.chunks) for parse in parses]
    head_counts = Counter(parse.head for parse in parses if parse.head)
    frequencies = [head_counts[parse.head] if parse.head else 0 for parse in parses]
    head_labels = ['no noun', *_label_integer_bins(_HEAD_EDGES[1:])]
    box_sizes = run.gt_boxes[rows, 2:] - run.gt_boxes[rows, :2]
    areas = 100 * box_sizes.prod(axis=1) / run.image_sizes[rows].prod(axis=1)
    return dict(
        chunks=_average_in_bins(chunks, hits, _CHUNK_EDGES, _label_integer_bins(_CHUNK_EDGES)),
        heads=_average_in_bins(frequencies, hits, _HEAD_EDGES, head_labels),
        area=_average_in_bins(areas, hits, _AREA_EDGES, _label_real_bins(_AREA_EDGES, '%')),
    )


def _break_down_f1(run: SavedRun, verdicts: Sequence[Verdict]) -> dict[str, Breakdown]:
    rows = [row for row, text in enumerate(run.instances) if text and not text.is_only_crowd]
    if run.is_single_box or not rows:
        return {}
    is_right = np.array([verdicts[row].error is None for row in rows])
    labels = _label_integer_bins(_OBJECT_EDGES)
    return dict(objects=_average_in_bins(run.num_boxes[rows], is_right, _OBJECT_EDGES, labels))


def compute_breakdowns(
    run: SavedRun, verdicts: Sequence[Verdict], parser: Parser
) -> dict[str, Breakdown]:
    """Break the scores down by what makes an expression hard.

    Args:
        run: The predictions.
        verdicts: One for each prediction.
        parser: Finds each expression's noun chunks and head noun.

    Returns:
        Those of these that the run allows. F1 by the number of true boxes (`objects`). For the
        expressions with one, box accuracy by the number of noun chunks (`chunks`), by how often the
        head noun occurs among them (`heads`), and by the percentage of the image that the box
        covers (`area`). The masks' mean IoU by the true mask's convexity (`convexity`).
    """
    breakdowns = _break_down_f1(run, verdicts) | _break_down_box_accuracy(run, parser)
    if (has_mask := ~np.isnan(run.convexity)).any():
        convexity, iou = run.convexity[has_mask], run.mask_iou[has_mask]
        labels = _label_real_bins(_CONVEXITY_EDGES)
        breakdowns['convexity'] = _average_in_bins(convexity, iou, _CONVEXITY_EDGES, labels)
    return breakdowns
