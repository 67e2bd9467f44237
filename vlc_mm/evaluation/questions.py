"""The official scores of VQAv2 and A-OKVQA, as fractions, and their files of predictions."""

import json
import re

from mmpretrain.registry import METRICS

from vlc_mm.evaluation.base import average_by_name
from vlc_mm.evaluation.submissions import SubmissionMetric
from vlc_mm.text.answers import score_answer


@METRICS.register_module()
class VQAMetric(SubmissionMetric):
    """Reports VQAv2's official `accuracy`, and `TYPE_accuracy` for each answer type.

    As in the official code, answers are normalized before they are compared, unless all ten
    annotators agree. If a question has three true answers or fewer, as is common in custom data,
    matching any of them scores 1.
    """

    prediction_key = 'pred_answer'
    label_keys = ('gt_answer', 'gt_choice')

    def keep(self, sample: dict) -> dict:
        """Keep the question's id, the answer, its type and, if it is labeled, its accuracy."""
        result = {key: sample.get(key) for key in ('question_id', 'pred_answer', 'answer_type')}
        if self.is_labelled(sample):
            gt_answers = sample.get('gt_answer') or [sample['choices'][sample['gt_choice']]]
            result['accuracy'] = score_answer(sample['pred_answer'], gt_answers)
        return result

    def score(self, results: list[dict]) -> dict[str, float]:
        """Average the accuracies overall and for each answer type."""
        by_type = sorted(
            (re.sub(r'\W+', '_', result['answer_type']) + '_accuracy', result['accuracy'])
            for result in results
            if result['answer_type']
        )
        return average_by_name([('accuracy', result['accuracy']) for result in results] + by_type)

    def submit(self, results: list[dict]) -> str:
        """Format the answers as the JSON list that VQAv2's server takes."""
        rows = [dict(question_id=row['question_id'], answer=row['pred_answer']) for row in results]
        return json.dumps(rows)


@METRICS.register_module()
class AOKVQAMetric(SubmissionMetric):
    """Reports A-OKVQA's `choice_accuracy` and `direct_accuracy`.

    `choice_accuracy` is the multiple-choice accuracy over all questions. `direct_accuracy` scores
    the generated answers, and leaves out questions that are marked difficult. An answer scores 1/3
    for each annotator who gave exactly that answer, up to 1. If a question has three true answers
    or fewer, any match after VQA's normalization scores 1.
    """

    prediction_key = 'pred_answer'
    label_keys = ('gt_answer', 'gt_choice')

    def keep(self, sample: dict) -> dict:
        """Keep the question's id, its predicted answers, and the scores that its labels allow."""
        prediction, gt_answers = sample['pred_answer'], sample.get('gt_answer')
        answer, scores = dict(direct_answer=prediction), {}
        if 'pred_choice' in sample:
            answer['multiple_choice'] = choice = sample['choices'][sample['pred_choice']]
            if 'gt_choice' in sample:
                scores['choice_accuracy'] = float(choice == sample['choices'][sample['gt_choice']])
        if gt_answers and not sample.get('difficult'):
            if len(gt_answers) > 3:
                scores['direct_accuracy'] = min(1.0, gt_answers.count(prediction) / 3)
            else:
                scores['direct_accuracy'] = score_answer(prediction, gt_answers)
        return dict(question_id=sample.get('question_id'), answer=answer, scores=scores)

    def score(self, results: list[dict]) -> dict[str, float]:
        """Average each score over the questions that have it."""
        return average_by_name(item for result in results for item in result['scores'].items())

    def submit(self, results: list[dict]) -> str:
        """Format the answers as the JSON object that A-OKVQA's server takes."""
        return json.dumps({result['question_id']: result['answer'] for result in results})
