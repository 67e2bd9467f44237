"""The scores of KiloGram and Winoground, which compare image-text pairs within small groups."""

import math
from collections import defaultdict
from collections.abc import Iterator

from mmpretrain.registry import METRICS

from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric, average_by_name


class _GroupMetric(GatheredMetric):
    """Collect the `pred_score` of each pair by group, and average what `score_group` yields.

    The dataset gives each pair its `group`, its index in the group (`place`) and, optionally,
    the `subset` under which the group is reported.
    """

    group_size: int

    def score_group(self, subset: str, scores: list[float]) -> Iterator[tuple[str, float]]:
        """Yield `(metric name, value)` for one group, given its pairs' scores in order."""
        raise NotImplementedError

    def process_sample(self, sample: dict) -> tuple:
        """Keep the pair's group, subset, index in the group and score."""
        if not math.isfinite(score := float(sample['pred_score'])):
            raise InputError(
                f'The score of {sample.get("img_path")} is {score}. Test with '
                'test_cfg.fp16=False and no --amp, or test an earlier checkpoint.'
            )
        return sample['group'], sample.get('subset', ''), sample['place'], score

    def compute_metrics(self, results: list) -> dict[str, float]:
        """Score every group, and average over the groups."""
        groups: dict[tuple, dict[int, float]] = defaultdict(dict)
        for group, subset, index, score in results:
            groups[group, subset][index] = score
        values: list[tuple[str, float]] = []
        for (group, subset), scores in groups.items():
            if len(scores) != self.group_size:
                raise InputError(
                    f'Group {group} has {len(scores)} of its {self.group_size} pairs. Make the '
                    f"data set's indices a multiple of {self.group_size}."
                )
            values += self.score_group(subset, [scores[index] for index in range(len(scores))])
        return average_by_name(values)


@METRICS.register_module()
class KiloGramMetric(_GroupMetric):
    """Reports how often the target tangram scores highest among ten candidates.

    Each of the dataset's `conditions` gets its own metric, such as `whole_black_accuracy`.

    If n tangrams tie for first place and the target is among them, the score is 1 / n. KiloGram's
    own code counts such a tie as 1, which gives perfect accuracy to a model that scores all pairs
    equally.
    """

    group_size = 10

    def score_group(self, subset: str, scores: list[float]) -> Iterator[tuple[str, float]]:
        """Yield the accuracy of one game, whose first pair is the target."""
        best = max(scores)
        yield f'{subset.replace("+", "_")}_accuracy', (scores[0] == best) / scores.count(best)


@METRICS.register_module()
class WinogroundMetric(_GroupMetric):
    """Reports Winoground's three scores, overall and for each `collapsed_tag`.

    An example has two captions and two images. It counts toward `text_score` if each image scores
    higher with its own caption, and toward `image_score` if each caption scores higher with its own
    image. It counts toward `group_score` if both are true. A tie counts as wrong.
    """

    group_size = 4

    def score_group(self, subset: str, scores: list[float]) -> Iterator[tuple[str, float]]:
        """Yield the scores of one group. Below, `c0_i1` is caption 0 paired with image 1."""
        c0_i0, c0_i1, c1_i0, c1_i1 = scores
        text_correct = c0_i0 > c1_i0 and c1_i1 > c0_i1
        image_correct = c0_i0 > c0_i1 and c1_i1 > c1_i0
        prefixes = ['', f'{subset.lower()}/'] if subset else ['']
        for prefix in prefixes:
            yield f'{prefix}text_score', text_correct
            yield f'{prefix}image_score', image_correct
            yield f'{prefix}group_score', text_correct and image_correct
