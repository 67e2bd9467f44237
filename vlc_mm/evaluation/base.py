"""The base of our metrics."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from mmengine.evaluator import BaseMetric


class GatheredMetric(BaseMetric):
    """Gathers results through `torch.distributed`, since nodes may share no temporary folder."""

    def __init__(self, prefix: str | None = None) -> None:
        # MMEngine's 'gpu' means "through the process group", and works with gloo too.
        super().__init__(collect_device='gpu', prefix=prefix or 'none')
        self.prefix = prefix  # Set late, or MMEngine warns that there is none.


def means_by_name(credits: Iterable[tuple[str, float]]) -> dict[str, float]:
    by_name = defaultdict(list)
    for name, credit in credits:
        by_name[name].append(credit)
    return {name: fmean(own) for name, own in by_name.items()}
