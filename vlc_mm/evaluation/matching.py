"""KiloGram's and Winoground's scores, from the `pred_score` of each pair."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from mmpretrain.registry import METRICS

from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric, means_by_name


class _GroupMetric(GatheredMetric):
    group_size: int

    def credits(self, subset: str, scores: list[float]) -> Iterator[tuple[str, float]]:
        raise NotImplementedError

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if not math.isfinite(score := float(sample['pred_score'])):
                raise InputError(
                    f'The score of {sample.get("img_path")} is {score}. Test without --amp, or '
                    'test an earlier checkpoint.'
                )
            self.results.append((sample['group'], sample.get('subset', ''), sample['place'], score))

    def compute_metrics(self, results: list) -> dict[str, float]:
        groups: dict[tuple, dict[int, float]] = defaultdict(dict)
        for group, subset, place, score in results:
            groups[group, subset][place] = score
        credits: list[tuple[str, float]] = []
        for (group, subset), scores in groups.items():
            if len(scores) != self.group_size:
                raise InputError(
                    f'Group {group} has {len(scores)} of its {self.group_size} pairs. Make the '
                    f"data set's indices a multiple of {self.group_size}."
                )
            credits += self.credits(subset, [scores[place] for place in range(len(scores))])
        return means_by_name(credits)


@METRICS.register_module()
class KiloGramMetric(_GroupMetric):
    """`CONDITION_accuracy`. A target that ties for first with n - 1 others earns 1 / n.

    KiloGram's own code gives it 1, by which a model that scores all pairs alike is perfect.
    """

    group_size = 10

    def credits(self, subset: str, scores: list[float]) -> Iterator[tuple[str, float]]:
        best = max(scores)
        yield f'{subset.replace("+", "_")}_accuracy', (scores[0] == best) / scores.count(best)


@METRICS.register_module()
class WinogroundMetric(_GroupMetric):
    """`text_score`, `image_score` and `group_score`, also by tag. A tie is a miss."""

    group_size = 4

    def credits(self, subset: str, scores: list[float]) -> Iterator[tuple[str, float]]:
        c0_i0, c0_i1, c1_i0, c1_i1 = scores
        text, image = c0_i0 > c1_i0 and c1_i1 > c0_i1, c0_i0 > c0_i1 and c1_i1 > c1_i0
        for prefix in dict.fromkeys(['', subset and f'{subset.lower()}/']):
            yield f'{prefix}text_score', text
            yield f'{prefix}image_score', image
            yield f'{prefix}group_score', text and image
