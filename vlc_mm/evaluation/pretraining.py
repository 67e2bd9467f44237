"""The validation losses and accuracies of pretraining."""

from statistics import fmean

from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import GatheredMetric


@METRICS.register_module()
class PretrainingMetric(GatheredMetric):
    """Report `mlm_loss`, `mim_loss`, `itm_loss`, `mlm_accuracy` and `itm_accuracy`.

    The losses are not multiplied by their training weights. The MLM scores are means over all
    masked tokens, so they do not depend on how the samples were batched.
    """

    def process_sample(self, sample: dict) -> dict:
        """Keep each objective's lists of `losses` and, where it has them, `correct` flags."""
        return sample['objectives']

    def compute_metrics(self, results: list) -> dict[str, float]:
        """Average each objective's lists over the whole data set."""
        metrics = {}
        for objective in results[0]:
            for field, suffix in (('losses', 'loss'), ('correct', 'accuracy')):
                values = [value for result in results for value in result[objective].get(field, ())]
                if values:
                    metrics[f'{objective}_{suffix}'] = fmean(values)
        return metrics
