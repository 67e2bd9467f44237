"""The base class of the metrics, and a helper for averaging their scores."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from mmengine.dist import broadcast_object_list, collect_results, is_main_process
from mmengine.evaluator import BaseMetric
from mmengine.evaluator.metric import _to_cpu

from vlc_mm.heartbeat import keep_in_touch, run_while_beating


class GatheredMetric(BaseMetric):
    """An MMEngine metric whose per-sample results are gathered through `torch.distributed`.

    MMEngine's default gathers them through a temporary folder, which nodes may not share.

    A subclass implements two methods. `process_sample` runs on every rank and reduces one
    prediction to a small result. `compute_metrics` runs once, on rank 0, on the results of all
    samples in dataset order, and returns a dict of named scores. For example:

    ```python
    @METRICS.register_module()  # from mmpretrain.registry
    class CountError(GatheredMetric):
        def process_sample(self, sample):
            return abs(int(sample['pred_label']) - int(sample['gt_label']))

        def compute_metrics(self, results):
            return {'mean_error': sum(results) / len(results)}
    ```

    A config then selects it with `test_evaluator = dict(type='CountError')`.

    Args:
        prefix: If given, each score is reported as `prefix/name`.
    """

    def __init__(self, prefix: str | None = None) -> None:
        # MMEngine's 'gpu' means "through the process group", and works with gloo too.
        super().__init__(collect_device='gpu', prefix=prefix or 'none')
        self.prefix = prefix  # Set late, or MMEngine warns that there is none.

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        """Store one result for each sample of a batch. MMEngine calls this after every step."""
        self.results.extend(self.process_sample(sample) for sample in data_samples)

    def process_sample(self, sample: dict) -> Any:
        """Reduce one sample to what `compute_metrics` needs.

        Args:
            sample: The fields of a `DataSample` that the model returned: its predictions
                (`pred_*`), and the labels and metadata from the dataset.

        Returns:
            Plain data. It is kept until the end of the test and then pickled, so it should be
            small and contain no GPU tensors.
        """
        raise NotImplementedError

    def evaluate(self, size: int) -> dict:
        """Gather the results of `size` samples, and return their scores on every rank.

        `compute_metrics` runs in a thread, so that the ranks can still communicate and handle
        signals. Unlike in MMEngine, a slow metric such as SPICE can therefore run for longer than
        the timeout of collective operations.
        """
        results = collect_results(self.results, size, self.collect_device)
        scores: list[dict] = [{}]
        with keep_in_touch():
            if is_main_process():
                results = _to_cpu(results)
                scores = [run_while_beating(lambda: self.compute_metrics(results))]
        broadcast_object_list(scores)
        self.results.clear()
        prefix = f'{self.prefix}/' if self.prefix else ''
        return {f'{prefix}{name}': score for name, score in scores[0].items()}


def average_by_name(scores: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Average `(name, score)` pairs for each name, in the order that the names first appear."""
    by_name = defaultdict(list)
    for name, score in scores:
        by_name[name].append(score)
    return {name: fmean(values) for name, values in by_name.items()}
