"""A progress bar for runs that are watched."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from tqdm import tqdm


@HOOKS.register_module()
class ProgressBarHook(Hook):
    def __init__(self, label: str = 'Training') -> None:
        self.label = label

    def before_train(self, runner: Runner) -> None:
        self._bar = tqdm(
            desc=self.label, total=runner.max_iters, initial=runner.iter, disable=runner.rank != 0
        )
        if not self._bar.disable and not self._bar.fp.isatty():
            self._bar.mininterval = self._bar.maxinterval = 15

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        if outputs and 'loss' in outputs:
            self._bar.set_postfix_str(f'loss {float(outputs["loss"]):.3f}', refresh=False)
        self._bar.update()

    def after_train(self, runner: Runner) -> None:
        self._bar.close()
