"""The official scores of VQAv2 and A-OKVQA, as fractions."""

import json
import re

from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import means_by_name
from vlc_mm.evaluation.submissions import SubmissionMetric
from vlc_mm.text.answers import answer_accuracy


@METRICS.register_module()
class VQAMetric(SubmissionMetric):
    """`accuracy`, and `TYPE_accuracy` for each answer type."""

    prediction_key = 'pred_answer'
    label_keys = ('gt_answer', 'gt_choice')

    def keep(self, sample: dict) -> dict:
        kept = {key: sample.get(key) for key in ('question_id', 'pred_answer', 'answer_type')}
        if self.is_labelled(sample):
            given = sample.get('gt_answer') or [sample['choices'][sample['gt_choice']]]
            kept['credit'] = answer_accuracy(sample['pred_answer'], given)
        return kept

    def score(self, results: list[dict]) -> dict[str, float]:
        typed = [
            (re.sub(r'\W+', '_', r['answer_type']) + '_accuracy', r['credit'])
            for r in results
            if r['answer_type']
        ]
        return means_by_name([*(('accuracy', r['credit']) for r in results), *sorted(typed)])

    def submit(self, results: list[dict]) -> str:
        return json.dumps(
            [dict(question_id=r['question_id'], answer=r['pred_answer']) for r in results]
        )


@METRICS.register_module()
class AOKVQAMetric(SubmissionMetric):
    """`choice_accuracy`, and `direct_accuracy` on the questions that are not marked difficult.

    A direct answer earns a third for each annotator who gave exactly it, up to 1. With three
    answers or fewer, as in data of one's own, any match after VQA's normalisation earns 1.
    """

    prediction_key = 'pred_answer'
    label_keys = ('gt_answer', 'gt_choice')

    def keep(self, sample: dict) -> dict:
        answer, credits = dict(direct_answer=sample['pred_answer']), {}
        if 'pred_choice' in sample:
            answer['multiple_choice'] = chosen = sample['choices'][sample['pred_choice']]
            if 'gt_choice' in sample:
                credits['choice_accuracy'] = float(chosen == sample['choices'][sample['gt_choice']])
        if (given := sample.get('gt_answer')) and not sample.get('difficult'):
            said = sample['pred_answer']
            credits['direct_accuracy'] = (
                min(1.0, given.count(said) / 3) if len(given) > 3 else answer_accuracy(said, given)
            )
        return dict(question_id=sample.get('question_id'), answer=answer, credits=credits)

    def score(self, results: list[dict]) -> dict[str, float]:
        return means_by_name(item for result in results for item in result['credits'].items())

    def submit(self, results: list[dict]) -> str:
        return json.dumps({result['question_id']: result['answer'] for result in results})
