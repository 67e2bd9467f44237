"""Progress bars for interactive runs and for long feature extraction."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from tqdm import tqdm


def make_progress_bar(label: str, total: int, shown: bool, initial: int = 0) -> tqdm:
    """Create a tqdm bar. If the output is not a terminal, it is redrawn only every 15 seconds."""
    bar = tqdm(desc=label, total=total, initial=initial, disable=not shown)
    if shown and not bar.fp.isatty():
        bar.mininterval = bar.maxinterval = 15
    return bar


@HOOKS.register_module()
class ProgressBarHook(Hook):
    """Shows a progress bar with the latest training loss, on rank 0.

    Args:
        label: The text in front of the bar.
    """

    def __init__(self, label: str = 'Training') -> None:
        self.label = label

    def before_train(self, runner: Runner) -> None:
        """Open the bar at the current iteration."""
        self._bar = make_progress_bar(self.label, runner.max_iters, runner.rank == 0, runner.iter)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        """Advance the bar and show the loss."""
        if outputs and 'loss' in outputs:
            self._bar.set_postfix_str(f'loss {float(outputs["loss"]):.3f}', refresh=False)
        self._bar.update()

    def after_train(self, runner: Runner) -> None:
        """Close the bar."""
        self._bar.close()
