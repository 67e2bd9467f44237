"""Builds a VQA head's list of answers from the training data, before training starts."""

import re
from collections import Counter

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from vlc_mm.engine.wrappers import iter_leaf_datasets, unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.text.answer_lists import group_spellings, select_common_answers
from vlc_mm.text.answers import normalise_answer


def _find_signs(answer: str) -> tuple[str, ...]:
    """Return the minus before a number and any trailing signs, as in '-5' and 'A+'."""
    return tuple(re.findall(r'(?<!\w)-(?=\d)|[+-]+$', answer))


@HOOKS.register_module()
class AnswerListHook(Hook):
    """Builds a new VQA head's answer list from the most common training answers.

    A head that was given an answer list keeps it.

    Args:
        rebuild: Also replace the list of a trained head. Answers that are in both lists keep their
            weights.
    """

    priority = 'VERY_HIGH'

    def __init__(self, rebuild: bool = False) -> None:
        self.rebuild = rebuild

    def before_train(self, runner: Runner) -> None:
        """Build the list if it is needed, and log how much of the training data it covers."""
        model = unwrap_model(runner.model)
        counts = Counter[str]()
        for dataset in iter_leaf_datasets(runner.train_dataloader.dataset):
            counts.update(getattr(dataset, 'answer_counts', ()))
        trained = model.has_trained_head
        if not runner.iter and (self.rebuild if trained else not model.has_answers):
            if not counts:
                raise InputError(
                    'The training data offers no answers to list. Use VQADataset, or set '
                    'model.answers.'
                )
            model.replace_answers(select_common_answers(counts, model.vqa_head.num_answers))
        listed = {normalise_answer(answer) for answer in model.answers}
        if not counts:
            return
        groups = group_spellings(counts)
        coverage = sum(groups[key].total() for key in listed & groups.keys()) / counts.total()
        message = f'{len(model.answers)} answers cover {coverage:.1%} of the training questions.'
        if coverage < 0.8 and trained and not self.rebuild:
            runner.logger.warning(
                f"{message} To list your data's own, set default_hooks.answers.rebuild=True."
            )
        else:
            runner.logger.info(message)
        if merged := [list(g) for g in groups.values() if len(set(map(_find_signs, g))) > 1]:
            runner.logger.warning(
                f"VQA's normalisation drops signs, so {merged[0]} count as one answer. If they "
                'differ, write their signs as words.'
            )
