"""The validation losses and accuracies of pretraining."""

from statistics import fmean

from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import GatheredMetric


@METRICS.register_module()
class PretrainingMetric(GatheredMetric):
    """Reports `mlm_loss`, `mim_loss`, `itm_loss`, `mlm_accuracy` and `itm_accuracy`.

    The objectives are masked language modeling (MLM), masked image modeling (MIM) and image-text
    matching (ITM). The losses are not multiplied by their training weights. The MLM metrics are
    means over all masked tokens, so they do not depend on the batch size.
    """

    def process_sample(self, sample: dict) -> dict:
        """Keep each objective's lists of `losses` and, where it has them, `correct` flags."""
        return sample['objectives']

    def compute_metrics(self, results: list) -> dict[str, float]:
        """Average each objective's lists over the whole dataset."""
        metrics = {}
        for objective in results[0]:
            for field, suffix in (('losses', 'loss'), ('correct', 'accuracy')):
                values = [value for result in results for value in result[objective].get(field, ())]
                if values:
                    metrics[f'{objective}_{suffix}'] = fmean(values)
        return metrics
