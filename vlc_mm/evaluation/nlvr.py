"""The official scores of NLVR2, and its file of predictions."""

import re
from collections import defaultdict
from statistics import fmean

from mmpretrain.registry import METRICS

from vlc_mm.evaluation.submissions import SubmissionMetric


@METRICS.register_module()
class NLVRMetric(SubmissionMetric):
    """Reports `accuracy` and `consistency` on NLVR2.

    Consistency is the fraction of sentences that are judged correctly on all their image pairs.
    """

    prediction_key = 'pred_label'
    label_keys = ('gt_label',)

    def keep(self, sample: dict) -> dict:
        """Keep the sample's identifier, and its predicted and true labels as booleans."""
        labels = {key: bool(sample[key]) for key in ('pred_label', 'gt_label') if key in sample}
        return dict(labels, identifier=sample['identifier'])

    def score(self, results: list[dict]) -> dict[str, float]:
        """Compute accuracy over the samples and consistency over the sentences."""
        by_sentence = defaultdict(list)
        for result in results:
            # An identifier is SPLIT-SET-PAIR-SENTENCE. Without PAIR, it names the sentence.
            sentence = re.sub(r'^([^-]*-[^-]*-)[^-]*(-[^-]*)$', r'\1\2', result['identifier'])
            by_sentence[sentence].append(result['pred_label'] == result['gt_label'])
        accuracy = fmean(result['pred_label'] == result['gt_label'] for result in results)
        return {'accuracy': accuracy, 'consistency': fmean(map(all, by_sentence.values()))}

    def submit(self, results: list[dict]) -> str:
        """Format the predictions as CSV lines of `identifier,True` or `identifier,False`."""
        return ''.join(f'{result["identifier"]},{result["pred_label"]}\n' for result in results)
