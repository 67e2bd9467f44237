"""The official scores of NLVR2."""

import re
from collections import defaultdict
from statistics import fmean

from mmpretrain.registry import METRICS

from vlc_mm.evaluation.submissions import SubmissionMetric


@METRICS.register_module()
class NLVRMetric(SubmissionMetric):
    """`accuracy`, and `consistency`: the share of sentences that are right on all their pairs."""

    prediction_key = 'pred_label'
    label_keys = ('gt_label',)

    def keep(self, sample: dict) -> dict:
        labels = {key: bool(sample[key]) for key in ('pred_label', 'gt_label') if key in sample}
        return dict(labels, identifier=sample['identifier'])

    def score(self, results: list[dict]) -> dict[str, float]:
        sentences = defaultdict(list)
        for result in results:
            # An identifier is SPLIT-SET-PAIR-SENTENCE.
            sentence = re.sub(r'^([^-]*-[^-]*-)[^-]*(-[^-]*)$', r'\1\2', result['identifier'])
            sentences[sentence].append(result['pred_label'] == result['gt_label'])
        return {
            'accuracy': fmean(right for own in sentences.values() for right in own),
            'consistency': fmean(map(all, sentences.values())),
        }

    def submit(self, results: list[dict]) -> str:
        return ''.join(f'{result["identifier"]},{result["pred_label"]}\n' for result in results)
