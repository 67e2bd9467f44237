"""A progress bar for runs that are watched."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from tqdm import tqdm


def progress_bar(label: str, total: int, shown: bool, initial: int = 0) -> tqdm:
    """A bar that, in a log file, is redrawn only now and then."""
    bar = tqdm(desc=label, total=total, initial=initial, disable=not shown)
    if shown and not bar.fp.isatty():
        bar.mininterval = bar.maxinterval = 15
    return bar


@HOOKS.register_module()
class ProgressBarHook(Hook):
    def __init__(self, label: str = 'Training') -> None:
        self.label = label

    def before_train(self, runner: Runner) -> None:
        self._bar = progress_bar(self.label, runner.max_iters, runner.rank == 0, runner.iter)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        if outputs and 'loss' in outputs:
            self._bar.set_postfix_str(f'loss {float(outputs["loss"]):.3f}', refresh=False)
        self._bar.update()

    def after_train(self, runner: Runner) -> None:
        self._bar.close()
