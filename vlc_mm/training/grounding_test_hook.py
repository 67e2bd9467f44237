"""Prepares a grounding model for a test whose texts have no target, or several."""

from collections.abc import Iterator
from functools import lru_cache

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlc_mm.engine.wrappers import iter_leaf_datasets, unwrap_model
from vlc_mm.models import VLCGrounding
from vlc_mm.ops.instances import DEFAULT_MIN_SCORE

_MAX_REMEMBERED_TEXTS = 4096  # More than LVIS has categories.


def _iter_records(runner: Runner) -> Iterator[dict]:
    for dataset in iter_leaf_datasets(runner.test_dataloader.dataset):
        if hasattr(dataset, 'get_data_info'):
            yield from map(dataset.get_data_info, range(len(dataset)))


def _remember_text_states(model: VLCGrounding) -> None:
    """Make the model run its text stem once for each text, and not once in each batch."""

    @lru_cache(_MAX_REMEMBERED_TEXTS)
    def encode(token_ids: tuple[int, ...]) -> Tensor:
        return model.backbone.text_stem(model.on_device(torch.tensor([token_ids])), None).states[0]

    def look_up(ids: Tensor, mask: Tensor) -> Tensor:
        texts = [tuple(row[is_token].tolist()) for row, is_token in zip(ids, mask, strict=True)]
        return pad_sequence([encode(text) for text in texts], batch_first=True)

    model.cached_text_states = look_up


class GroundingTestHook(Hook):
    """Lends a threshold to a model that has none, and shares the work on a category's name.

    It changes nothing in a test of expressions with one box each, or of another task.
    """

    def before_test_epoch(self, runner: Runner) -> None:
        """Look at the test's labels. The weights are loaded by now."""
        if not isinstance(model := unwrap_model(runner.model), VLCGrounding):
            return
        has_categories = has_other_counts = False
        for record in _iter_records(runner):
            has_categories |= 'category' in record
            has_other_counts |= 'gt_bboxes' in record and len(record['gt_bboxes']) != 1
            if has_categories and has_other_counts:
                break
        if has_categories and model.backbone.has_deep_stems:
            _remember_text_states(model)  # Every photo is asked about the same names.
        if has_other_counts and model.min_score is None:
            # Without one, it would list its candidates only where a text's labels call for them.
            model.calibrate(DEFAULT_MIN_SCORE)
            runner.logger.warning(
                'The model was not trained on texts with no target or several, so it has no '
                f'threshold. Using {DEFAULT_MIN_SCORE}; set model.min_score for another.'
            )
