"""Says in a few lines what a run is about to do and, at its end, where the results are."""

import time
from collections.abc import Sized
from datetime import timedelta
from pathlib import Path
from typing import Any

from mmengine.hooks import CheckpointHook, Hook, LoggerHook
from mmengine.runner import BaseLoop, Runner

from vlc_mm.config_tree import nested_dicts
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.visualization.curves_hook import CURVES_FILE, list_best_checkpoints

_WEIGHT_KEYS = ('checkpoint', 'pretrained', 'pretrained_words')


def _format_count(count: int) -> str:
    return f'{count / 1e6:.1f} M' if count >= 1e6 else f'{count:,}'


def _describe_model(runner: Runner) -> str:
    model = unwrap_model(runner.model)
    name = type(model).__name__
    if (backbone := getattr(model, 'backbone', None)) is not None:
        name += f' on {type(backbone).__name__}'
    parameters = list(model.parameters())
    facts = [name, f'{_format_count(sum(p.numel() for p in parameters))} parameters']
    parts = nested_dicts(runner.cfg.get('model'))
    if size := next((part['img_size'] for part in parts if part.get('img_size')), None):
        facts.append(f'image size {size}')
    return ', '.join(facts + [f'on {p.device.type}' for p in parameters[:1]])


def _describe_weights(runner: Runner) -> str:
    if source := runner.cfg.get('load_from'):
        return f'{source}, to resume' if runner.cfg.get('resume') else str(source)
    parts = nested_dicts(runner.cfg.get('model'))
    sources = [part.get(key) for part in parts for key in _WEIGHT_KEYS]
    return ', '.join(dict.fromkeys(s for s in sources if s and isinstance(s, str))) or 'random'


def _describe_data(dataset: Any) -> str:
    parts = getattr(dataset, 'datasets', [dataset])
    places = [getattr(part, 'ann_file', '') or getattr(part, 'data_root', '') for part in parts]
    origin = ', '.join(dict.fromkeys(str(place) for place in places if place))
    return f'{len(dataset):,} samples' + (f' from {origin}' if origin else '')


class SummaryHook(Hook):
    """Logs the plan, makes the first and the last update log their progress, and names the results.

    `UpdateTrainLoop` adds the batch, the number of updates and the learning rates to the plan.
    """

    priority = 'LOWEST'

    def before_run(self, runner: Runner) -> None:
        """Log the plan, before the weights are loaded or features are cached."""
        self._start_time = time.monotonic()
        facts = {'Model': _describe_model(runner), 'Weights': _describe_weights(runner)}
        # By now the runner has built the loops that it will run, and the others are still configs.
        loops = dict(Training=runner._train_loop, Validation=runner._val_loop)
        for name, loop in dict(loops, Test=runner._test_loop).items():
            if isinstance(loop, BaseLoop) and isinstance(loop.dataloader.dataset, Sized):
                facts[f'{name} data'] = _describe_data(loop.dataloader.dataset)
        facts['Work directory'] = runner.work_dir
        facts['Full log'] = runner.logger.log_file
        runner.logger.info('\n'.join(f'{name}: {fact}' for name, fact in facts.items()))

    def before_train(self, runner: Runner) -> None:
        """Log how much of the model will change, now that the other hooks have frozen the rest."""
        trained = sum(p.numel() for p in runner.model.parameters() if p.requires_grad)
        runner.logger.info(f'Training {_format_count(trained)} parameters.')
        self._start_iter = runner.iter
        self._intervals: dict[LoggerHook, int] = {}

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Have the first and the last update logged. A slow run would long show no ETA."""
        if runner.iter in (self._start_iter, runner.max_iters - 1):
            self._intervals = {h: h.interval for h in runner.hooks if isinstance(h, LoggerHook)}
            for hook in self._intervals:
                hook.interval = 1

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        """Give the logger its own interval back."""
        for hook, interval in self._intervals.items():
            hook.interval = interval
        self._intervals = {}

    def after_train(self, runner: Runner) -> None:
        """Log how long training took, and where its checkpoints and curves are."""
        duration = timedelta(seconds=round(time.monotonic() - self._start_time))
        lines = [f'Finished at update {runner.iter}, after {duration}.']
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook) and hook.last_ckpt:
                lines.append(f'Latest checkpoint: {hook.last_ckpt}')
        for best in list_best_checkpoints(runner):
            lines.append(f'Best checkpoint: {best.path} ({best.score_name} {best.score:.4f})')
        if (curves := Path(runner.work_dir, CURVES_FILE)).is_file():
            lines.append(f'Curves: {curves}')
        runner.logger.info('\n'.join(lines))
