"""A grounding run's scores by split and by difficulty (appendix F), and its worst errors."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vlc_mm.evaluation.saved_run import SavedRun
from vlc_mm.text.nouns import Parser

# Each bin's lower edge.
_CHUNK_COUNTS = (0, 1, 2, 3, 4, 5)
_HEAD_FREQUENCIES = (0, 1, 2, 5, 10, 30, 100, 300, 1000)
_AREA_PERCENTS = (0, 1, 2, 5, 10, 15, 20, 30, 50)
_CONVEXITIES = (0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Scores:
    """Those of `GroundingMetric`. The masks' cover `masked` of the `count` expressions."""

    count: int
    box_accuracy: float
    masked: int
    mask_ciou: float | None
    mask_miou: float | None


@dataclass(frozen=True)
class Bin:
    label: str
    count: int
    mean: float | None


@dataclass(frozen=True)
class Breakdown:
    bins: list[Bin]
    overall: float


def scores(run: SavedRun, rows: Sequence[int] | None = None) -> Scores:
    chosen = np.arange(len(run.texts)) if rows is None else np.array(rows)
    shared, union = run.mask_shared[chosen], run.mask_union[chosen]
    shared, union = shared[~np.isnan(union)], union[~np.isnan(union)]
    ciou = miou = None
    if len(union):
        ciou = float(shared.sum() / max(union.sum(), 1))
        miou = float((shared / np.maximum(union, 1)).mean())
    return Scores(len(chosen), float(run.hits[chosen].mean()), len(union), ciou, miou)


def split_scores(run: SavedRun) -> dict[str, Scores]:
    rows = defaultdict(list)
    for row, split in enumerate(run.splits):
        rows[split].append(row)
    return {split: scores(run, members) for split, members in rows.items()}


def _whole_labels(edges: Sequence[int]) -> list[str]:
    spans = [(low, high - 1) for low, high in pairwise(edges)]
    return [*(f'{a}' if a == b else f'{a}\u2013{b}' for a, b in spans), f'{edges[-1]}+']


def _range_labels(edges: Sequence[float], unit: str = '') -> list[str]:
    inner = (f'{low}\u2013{high}{unit}' for low, high in pairwise(edges[1:]))
    return [f'<{edges[1]}{unit}', *inner, f'≥{edges[-1]}{unit}']


def _binned(
    keys: Sequence[float] | np.ndarray,
    values: np.ndarray,
    edges: Sequence[float],
    labels: list[str],
) -> Breakdown:
    """The mean of `values` in each bin, from the first that is filled to the last."""
    places = np.digitize(keys, edges[1:])
    counts, totals = np.bincount(places), np.bincount(places, values.astype(float))
    bins = [
        Bin(labels[at], int(counts[at]), float(totals[at] / counts[at]) if counts[at] else None)
        for at in range(places.min(), len(counts))
    ]
    return Breakdown(bins, float(values.mean()))


def breakdowns(run: SavedRun, parser: Parser) -> dict[str, Breakdown]:
    """Box accuracy by `chunks`, `heads` and `area`; with masks, their mean IoU by `convexity`."""
    parses = parser.parse(run.texts)
    chunks = [len(parse.chunks) for parse in parses]
    heads = Counter(parse.head for parse in parses if parse.head)
    frequencies = [heads[parse.head] if parse.head else 0 for parse in parses]
    head_labels = ['no head', *_whole_labels(_HEAD_FREQUENCIES[1:])]
    sides = run.true_boxes[:, 2:] - run.true_boxes[:, :2]
    percents = 100 * sides.prod(axis=1) / run.sizes.prod(axis=1)
    found = dict(
        chunks=_binned(chunks, run.hits, _CHUNK_COUNTS, _whole_labels(_CHUNK_COUNTS)),
        heads=_binned(frequencies, run.hits, _HEAD_FREQUENCIES, head_labels),
        area=_binned(percents, run.hits, _AREA_PERCENTS, _range_labels(_AREA_PERCENTS, '%')),
    )
    if (shaped := ~np.isnan(run.convexity)).any():
        found['convexity'] = _binned(
            run.convexity[shaped], run.mask_iou[shaped], _CONVEXITIES, _range_labels(_CONVEXITIES)
        )
    return found


def worst_errors(run: SavedRun, count: int) -> list[int]:
    """The rows of wrong boxes, by rising IoU and then falling confidence.

    A photo gets a second place only when every photo with an error has one.
    """
    order = np.lexsort((-run.confidence, run.box_iou))
    errors = order[~run.hits[order]].tolist()
    seen: Counter[str] = Counter()
    turns = []
    for row in errors:
        turns.append(seen[run.photos[row]])
        seen[run.photos[row]] += 1
    return [errors[place] for place in sorted(np.argsort(turns, kind='stable')[:count])]
