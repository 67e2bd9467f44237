"""Trains and tests a config. `vlc-mm train`, `vlc-mm test` and `vlc_mm.apis` call this module.

Both build an MMEngine `Runner`, with a few defaults and checks added. Whatever the config, the run
uses vlc_mm's checkpoint loader, atomic saving and launcher.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import count
from pathlib import Path
from typing import Any

import mmengine
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import is_distributed, is_main_process
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from vlc_mm.checkpoints.io import locate_checkpoint
from vlc_mm.checkpoints.latest import (
    find_latest_intact,
    get_checkpoint_folder,
    is_intact,
    was_saved_before_requeue,
)
from vlc_mm.config_tree import nested_dicts
from vlc_mm.engine.compiling import compile_blocks
from vlc_mm.engine.folder_lock import lock_folder
from vlc_mm.engine.launcher import init_dist
from vlc_mm.engine.resume import ResumeSettingsHook
from vlc_mm.engine.stem_memory_hook import StemMemoryHook
from vlc_mm.engine.threads import limit_threads
from vlc_mm.errors import InputError
from vlc_mm.evaluation import DumpPredictions
from vlc_mm.evaluation.submissions import SubmissionMetric
from vlc_mm.integration.dispatch import our_run
from vlc_mm.training.config_defaults import apply_checkpoint_defaults
from vlc_mm.training.configs import DATALOADER_KEYS
from vlc_mm.training.start_checks import StartChecksHook

_OUT_SUFFIXES = ('.pkl', '.pickle', '.json', '.yaml', '.yml')
_RUN_COUNTER = count()
_STOCK_HOOKS = ('runtime_info', 'timer', 'sampler_seed', 'logger', 'param_scheduler', 'checkpoint')


def _drop_frozen_weight_warnings(record: logging.LogRecord) -> bool:
    """MMEngine warns of each frozen tensor, and hundreds of those would bury a real warning."""
    return 'is skipped since its requires_grad=' not in str(record.msg)


def _complete_config(config: Config) -> None:
    """Fill in defaults, in place, and drop settings that MMEngine would refuse."""
    if (source := config.get('load_from')) and Path(source).expanduser().is_dir():
        config.load_from = str(locate_checkpoint(str(source)))  # Chosen once for the whole run.
    apply_checkpoint_defaults(config)
    for metric in nested_dicts([config.get('val_evaluator'), config.get('test_evaluator')]):
        if metric.get('submission'):
            file = Path(config.work_dir, Path(metric['submission']).expanduser())
            metric['submission'] = str(file.absolute())
    for name in DATALOADER_KEYS:
        if (loader := config.get(name)) is not None:
            loader.setdefault('collate_fn', dict(type='default_collate'))
            loader.setdefault('pin_memory', True)
            loader.setdefault('persistent_workers', True)
            loader.pin_memory &= get_device() != 'cpu'
            loader.persistent_workers &= loader.get('num_workers', 0) > 0
    # None turns a hook off, but MMEngine accepts that only for the hooks that it adds itself.
    for name, hook in list((config.get('default_hooks') or {}).items()):
        if hook is None and name not in _STOCK_HOOKS:
            del config.default_hooks[name]
    if run_index := next(_RUN_COUNTER):
        # MMEngine would give two runs that start in one second the same logger and message hub.
        name = config.get('experiment_name') or Path(config.filename or 'run').stem
        config.experiment_name = f'{name}_{run_index}'


def _build_runner(config: Config, checks: StartChecksHook) -> Runner:
    _complete_config(config)
    while Path(config.work_dir, time.strftime('%Y%m%d_%H%M%S')).exists():
        time.sleep(0.1)  # Two runs that start in one second would share a log folder.
    runner = RUNNERS.build(config) if 'runner_type' in config else Runner.from_cfg(config)
    runner.logger.addFilter(_drop_frozen_weight_warnings)
    runner.register_hook(checks)
    runner.register_hook(StemMemoryHook())
    options = runner.cfg.get('compile')
    options = {} if options is True else options
    if isinstance(options, dict) and compile_blocks(runner.model, **options):
        vars(runner)['_maybe_compile'] = lambda target: None  # Do not compile the whole step too.
    return runner


def get_checkpoint_hook(config: Config) -> dict:
    """Return the config of the run's checkpoint hook, which is empty if it has none."""
    return (config.get('default_hooks') or {}).get('checkpoint') or {}


def find_latest_checkpoint(config: Config) -> tuple[str | None, list[str]]:
    """Return a run's latest intact checkpoint or None, and the later ones that are damaged."""
    hook = get_checkpoint_hook(config)
    return find_latest_intact(config.work_dir, hook.get('out_dir'), hook.get('filename_tmpl'))


def _choose_resume_point(config: Config, resume: str | None) -> tuple[str | None, list[str]]:
    """Return the checkpoint to resume from or None, and the later ones that are damaged."""
    if resume is None and config.get('resume'):
        resume = config.get('load_from') or 'auto'
    # Slurm reruns a requeued job's first command, which must not undo what the job has done.
    if resume == 'auto' or was_saved_before_requeue(config.work_dir):
        return find_latest_checkpoint(config)
    if resume and Path(resume).expanduser().is_dir():  # A best checkpoint has no optimizer state.
        latest, damaged = find_latest_intact(os.path.expanduser(resume))
        return latest or resume, damaged
    if resume and resume.endswith('.pth') and Path(resume).is_file() and not is_intact(resume):
        raise InputError(
            f'{resume} is cut short or damaged. A bare --resume takes the latest intact one.'
        )
    return resume, []


@contextmanager
def _lock_run_folders(config: Config) -> Iterator[None]:
    """Lock the folders that a run saves in. Only rank 0 does, so the ranks must be joined first."""
    if config.get('launcher', 'none') != 'none' and not is_distributed():
        init_dist(config.launcher, **config.get('env_cfg', {}).get('dist_cfg', {}))
    out_dir = get_checkpoint_hook(config).get('out_dir')
    with lock_folder(config.work_dir), lock_folder(get_checkpoint_folder(config.work_dir, out_dir)):
        yield


def train(config: Config, resume: str | None = None) -> Runner:
    """Train the model of a config.

    Unless the run continues the one in its work folder, that one is first moved to a subfolder.

    Args:
        config: A config from `load_config`. It is not changed.
        resume: A checkpoint to resume from, or 'auto' for the work folder's latest intact one if
            there is any. With None, the config's own `resume` decides. A job that Slurm has
            requeued always resumes from its own checkpoints.

    Returns:
        The runner, which holds the trained model.
    """
    if config.get('train_cfg') is None:
        raise InputError(f'{config.filename} is a test, with nothing to train. Use tools/test.py.')
    config = deepcopy(config)
    if (hook := get_checkpoint_hook(config)).get('type') == 'CheckpointHook':
        hook.update(type='mmpretrain.SafeCheckpointHook')  # It came from another package's base.
    checks = StartChecksHook()
    with our_run(), checks.explain_setup_errors(config.filename), _lock_run_folders(config):
        resume, damaged = _choose_resume_point(config, resume and str(resume))
        # With nothing to resume yet, `load_from` still applies: one command serves a requeued job.
        config.resume = resume is not None
        config.load_from = resume or config.get('load_from')
        if config.get('load_from') and config.model.get('init_cfg'):
            config.model.init_cfg = None  # It would be fetched only to be overwritten.
        runner = _build_runner(config, checks)
        runner.register_hook(ResumeSettingsHook())
        for path in damaged:
            runner.logger.warning(f'{path} is cut short or damaged. Resuming from {resume}.')
        with limit_threads(runner.model):
            runner.train()
    return runner


def evaluate(
    config: Config, checkpoint: str, out: str | None = None, out_item: str = 'pred'
) -> dict[str, Any]:
    """Score a checkpoint on the config's test set.

    Args:
        config: A config from `load_config`. It is not changed.
        checkpoint: The weights to test: a file, a work folder, a URL or a model's name.
        out: A pickle, JSON or YAML file to write.
        out_item: What to write there: 'pred' for the predictions, or 'metrics'.

    Returns:
        Each metric's value, by name.
    """
    if out is not None and Path(out).suffix not in _OUT_SUFFIXES:
        raise InputError(f'Cannot write {out}. End its name with {" or ".join(_OUT_SUFFIXES)}.')
    config = deepcopy(config)
    config.load_from = str(checkpoint)
    config.resume = False
    checks = StartChecksHook()
    with our_run(), checks.explain_setup_errors(config.filename):
        runner = _build_runner(config, checks)
        if out is not None:
            Path(out).parent.mkdir(parents=True, exist_ok=True)
            if out_item == 'pred':
                for metric in runner.test_evaluator.metrics:
                    if isinstance(metric, SubmissionMetric):
                        metric.needs_labels = False
                runner.test_evaluator.metrics.append(DumpPredictions(out))
        with limit_threads(runner.model):
            metrics = runner.test()
    if out is not None and out_item == 'metrics' and is_main_process():
        mmengine.dump(metrics, out)
    return metrics
