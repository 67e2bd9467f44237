"""Gives a grounding model the score above which it reports an object."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from vlc_mm.engine.checkpoint_hook import SafeCheckpointHook
from vlc_mm.engine.wrappers import iter_leaf_datasets, unwrap_model
from vlc_mm.models import VLCGrounding
from vlc_mm.ops.instances import DEFAULT_MIN_SCORE


def _list_box_counts(runner: Runner) -> set[int]:
    """Return the numbers of boxes that the training texts have."""
    counts: set[int] = set()
    for dataset in iter_leaf_datasets(runner.train_dataloader.dataset):
        if hasattr(dataset, 'get_data_info'):
            records = map(dataset.get_data_info, range(len(dataset)))
            counts.update(len(record['gt_bboxes']) for record in records if 'gt_bboxes' in record)
    return counts


class MinScoreHook(Hook):
    """Stores in the model what its data teaches, and the threshold that validation has chosen.

    A model that trains on one box for each text gets no threshold, whatever it started from.
    """

    priority = 'ABOVE_NORMAL'  # Before the checkpoint hook saves the best weights.

    def __init__(self) -> None:
        self._is_unsaved = False

    @classmethod
    def add_to(cls, runner: Runner) -> None:
        """Register the hook, unless the runner has it already."""
        if not any(isinstance(hook, cls) for hook in runner.hooks):
            runner.register_hook(cls())

    def before_train(self, runner: Runner) -> None:
        """Look for texts with no target or several."""
        if not isinstance(model := unwrap_model(runner.model), VLCGrounding):
            return
        counts = _list_box_counts(runner)
        min_score = None
        if counts - {1}:
            is_resumed = runner.iter and model.min_score is not None
            min_score = model.min_score if is_resumed else DEFAULT_MIN_SCORE
        model.calibrate(min_score, knows_absence=0 in counts)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        """Take the `min_score` that the metric returns, under any prefix."""
        model = unwrap_model(runner.model)
        if not isinstance(model, VLCGrounding) or model.min_score is None:
            return
        scores, before = metrics or {}, model.min_score
        if names := [name for name in scores if name.rpartition('/')[2] == 'min_score']:
            model.calibrate(float(scores[min(names, key=len)]), model.knows_absence)
            self._is_unsaved |= model.min_score != before

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        """Note that the next checkpoint will hold the threshold."""
        self._is_unsaved = False

    def after_train(self, runner: Runner) -> None:
        """Save the last checkpoint again, because it was written before its validation."""
        for hook in runner.hooks:
            if self._is_unsaved and isinstance(hook, SafeCheckpointHook):
                hook.save_again(runner)
