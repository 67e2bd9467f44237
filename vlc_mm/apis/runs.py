"""Training and testing, with the checks that spare a wasted run."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import mmengine
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import RUNNERS
from mmengine.runner import Runner, find_latest_checkpoint

from vlc_mm.apis.configs import LOADERS
from vlc_mm.checkpoints import description
from vlc_mm.errors import InputError
from vlc_mm.evaluation import DumpPredictions
from vlc_mm.models.tasks.base import VLCTask

_OUT_SUFFIXES = ('.pkl', '.pickle', '.json', '.yaml', '.yml')


def _build_runner(config: Config) -> Runner:
    for name in LOADERS:
        if (loader := config.get(name)) is not None:
            loader.setdefault('collate_fn', dict(type='default_collate'))
            loader.setdefault('pin_memory', True)
            loader.setdefault('persistent_workers', True)
            loader.pin_memory &= get_device() != 'cpu'
            loader.persistent_workers &= loader.get('num_workers', 0) > 0
    return RUNNERS.build(config) if 'runner_type' in config else Runner.from_cfg(config)


def _task(runner: Runner) -> VLCTask | None:
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    return model if isinstance(model, VLCTask) else None


class _CheckStart(Hook):
    """Looks at the loaded weights, before the first step."""

    def __init__(self, resuming: bool) -> None:
        self.resuming = resuming

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self.resuming and not {'optimizer', 'message_hub'} <= set(checkpoint):
            raise InputError(
                f'{runner.cfg.load_from} holds weights but no training state to resume. '
                f'Start from it with --cfg-options load_from={runner.cfg.load_from}'
            )
        task = _task(runner)
        packed = checkpoint.get('state_dict', {}).get(description.KEY)
        if self.resuming and task is not None and packed is not None:
            _require_task(task, description.unpack(packed)['task'], runner.cfg.load_from)

    def before_train(self, runner: Runner) -> None:
        task = _task(runner)
        if task is None or 'backbone.text_embed.words' not in getattr(task.load_report, 'new', ()):
            return
        if runner.cfg.optim_wrapper.get('paramwise_cfg', {}).get('layer_decay_rate', 1) < 1:
            runner.logger.warning(
                'The text embeddings are untrained, and layer decay will all but freeze them. '
                'Give a pretrained VLC with --cfg-options load_from=CHECKPOINT, or use '
                'vlc_base_grounding_from_mae.py.'
            )


def _require_task(task: VLCTask, kind: str, source: str) -> None:
    if kind not in (type(task).__name__, description.UNDESCRIBED):
        raise InputError(
            f'{source} holds {kind} weights, and the config is for {type(task).__name__}. Use the '
            f'config that trained it, or first train from it with --cfg-options load_from={source}'
        )


def train(config: Config, resume: str | None = None) -> Runner:
    """Train. `resume` is a checkpoint, or 'auto' for the work folder's latest if there is one."""
    config = deepcopy(config)
    if resume is None and config.get('resume'):
        resume = config.get('load_from') or 'auto'
    if resume == 'auto':
        resume = find_latest_checkpoint(config.work_dir)
    # With nothing to resume yet, `load_from` still applies: one command serves a requeued job.
    config.resume, config.load_from = resume is not None, resume or config.get('load_from')
    if config.get('load_from') and config.model.get('init_cfg'):
        config.model.init_cfg = None  # It would be fetched only to be overwritten.
    runner = _build_runner(config)
    runner.register_hook(_CheckStart(config.resume), 'HIGHEST')
    runner.train()
    return runner


def evaluate(
    config: Config, checkpoint: str, out: str | None = None, out_item: str = 'pred'
) -> dict[str, Any]:
    """Score `checkpoint` on the test set. `out` gets the predictions, or with 'metrics' those."""
    if out is not None and Path(out).suffix not in _OUT_SUFFIXES:
        raise InputError(
            f'Cannot write {out}. End its name with one of {", ".join(_OUT_SUFFIXES)}.'
        )
    config = deepcopy(config)
    config.load_from, config.resume = str(checkpoint), False
    runner = _build_runner(config)
    runner.load_or_resume()
    if (task := _task(runner)) is not None and (report := task.load_report) is not None:
        _require_task(task, report.kind, report.source)
        if report.new:
            raise InputError(
                f'{checkpoint} has no {report.new[0]}, which would be tested untrained. '
                'Use the config that trained it.'
            )
    if out is not None:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        if out_item == 'pred':
            runner.test_evaluator.metrics.append(DumpPredictions(out))
    metrics = runner.test()
    if out is not None and out_item == 'metrics' and is_main_process():
        mmengine.dump(metrics, out)
    return metrics
