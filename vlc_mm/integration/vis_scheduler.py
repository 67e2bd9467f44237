"""Lets MMPretrain's `vis_scheduler.py` draw the schedule of a config with `UpdateTrainLoop`."""

import math
from functools import wraps
from typing import Any

from mmengine.runner import IterBasedTrainLoop, Runner


def _build_stand_in_loop(runner: Runner, loop: dict, batches: list) -> IterBasedTrainLoop:
    """Build a stock loop of the same length as `loop`, in which each of `batches` is an update."""
    updates = loop.get('max_iters') or math.ceil(loop.get('max_epochs', 1) * len(batches))
    # The loop sleeps for two seconds whenever its batches run out.
    return IterBasedTrainLoop(runner, type(batches)(range(updates)), updates)


def apply() -> bool:
    """Wrap the building of the training loop."""
    stock_build = Runner.build_train_loop

    # `vis_scheduler.py` trains a dummy model on a list of numbers, which our loop cannot batch.
    @wraps(stock_build)
    def build_train_loop(self: Runner, loop: Any) -> Any:
        is_ours = isinstance(loop, dict) and loop.get('type') == 'UpdateTrainLoop'
        if is_ours and type(self._train_dataloader).__name__ == 'FakeDataloader':
            return _build_stand_in_loop(self, loop, self._train_dataloader)
        return stock_build(self, loop)

    Runner.build_train_loop = build_train_loop
    return True
