"""Gives a VQA head the answers of its training data."""

import re
from collections import Counter

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from vlc_mm.engine.wrappers import leaf_datasets, unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.text.answer_lists import commonest_answers, spellings
from vlc_mm.text.answers import normalise_answer


def _signs(answer: str) -> list[str]:
    return re.findall(r'(?<!\w)-(?=\d)|[+-]+$', answer)


@HOOKS.register_module()
class AnswerListHook(Hook):
    """Lists the commonest answers for a new head that was given none, and logs what they cover.

    Args:
        rebuild: Do so for a trained head too. The answers that it knew keep their weights.
    """

    priority = 'VERY_HIGH'

    def __init__(self, rebuild: bool = False) -> None:
        self.rebuild = rebuild

    def before_train(self, runner: Runner) -> None:
        model, counts = unwrap_model(runner.model), Counter[str]()
        for dataset in leaf_datasets(runner.train_dataloader.dataset):
            counts.update(getattr(dataset, 'answer_counts', ()))
        trained = model.has_trained_head
        if not runner.iter and (self.rebuild if trained else not model.has_answers):
            if not counts:
                raise InputError(
                    'The training data offers no answers to list. Use VQADataset, or set '
                    'model.answers.'
                )
            model.replace_answers(commonest_answers(counts, model.vqa_head.num_answers))
        listed, groups = {*map(normalise_answer, model.answers)}, spellings(counts)
        if not counts:
            return
        share = sum(groups[answer].total() for answer in listed & groups.keys()) / counts.total()
        message = f'{len(model.answers)} answers cover {share:.1%} of the training questions.'
        if share < 0.8 and trained and not self.rebuild:
            runner.logger.warning(
                f"{message} To list your data's own, set default_hooks.answers.rebuild=True."
            )
        else:
            runner.logger.info(message)
        if merged := [[*own] for own in groups.values() if len({repr(_signs(a)) for a in own}) > 1]:
            runner.logger.warning(
                f"VQA's normalisation drops signs, so {merged[0]} count as one answer. If they "
                'differ, write their signs as words.'
            )
