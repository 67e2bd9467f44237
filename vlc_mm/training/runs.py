"""Trains a config. `vlc-mm train` and `vlc_mm.apis` call this module.

Whatever the config, the run uses vlc_mm's checkpoint loader, atomic saving and launcher.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

from mmengine.config import Config
from mmengine.runner import Runner

from vlc_mm.checkpoints.latest import (
    LAST,
    find_latest_intact,
    get_checkpoint_folder,
    is_intact,
    was_saved_before_requeue,
)
from vlc_mm.engine.config_dump import CONFIGURED_START
from vlc_mm.engine.folder_lock import lock_folder
from vlc_mm.engine.launcher import set_up_devices
from vlc_mm.engine.resume import ResumeSettingsHook
from vlc_mm.engine.threads import limit_threads
from vlc_mm.errors import InputError
from vlc_mm.integration.dispatch import our_run
from vlc_mm.training.runner_setup import build_runner
from vlc_mm.training.settings import check_settings
from vlc_mm.training.start_checks import StartChecksHook


def get_checkpoint_hook(config: Config) -> dict:
    """Return the config of the run's checkpoint hook, which is empty if it has none."""
    custom = (h for h in config.get('custom_hooks') or () if 'CheckpointHook' in str(h.get('type')))
    return (config.get('default_hooks') or {}).get('checkpoint') or next(custom, {})


def _use_safe_checkpoint_hook(config: Config) -> None:
    """Replace MMEngine's checkpoint hook, which another package's base names or leaves implied."""
    config.default_hooks = config.get('default_hooks') or {}
    config.default_hooks.setdefault('checkpoint', dict(type='CheckpointHook', interval=1))
    if (hook := get_checkpoint_hook(config)).get('type') == 'CheckpointHook':
        hook.update(type='mmpretrain.SafeCheckpointHook')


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


def _has_saved_before(work_dir: Path) -> bool:
    return (work_dir / LAST).exists() or any(work_dir.glob(f'earlier_run_*/{LAST}'))


@contextmanager
def _lock_run_folders(config: Config) -> Iterator[None]:
    """Lock the folders that a run saves in. Only rank 0 does, so the ranks must be joined first."""
    set_up_devices(config)
    out_dir = get_checkpoint_hook(config).get('out_dir')
    with lock_folder(config.work_dir), lock_folder(get_checkpoint_folder(config.work_dir, out_dir)):
        yield


def train(config: Config, resume: str | None = None) -> Runner:
    """Train the model that a config describes.

    The config's keys are checked first. A misspelled key or a value of the wrong type raises an
    error before anything is built or downloaded. The work directory is locked during the run, so a
    second job cannot write to it. If the directory contains a run that is not being resumed, that
    run is moved to a subfolder.

    A resumed run takes its length, learning rate and other optimizer settings from `config`.
    However, it cannot change the kind of optimizer, or add or remove LoRA. Schedulers other than
    `WarmupLinearLR` and `WarmupCosineLR` keep their saved settings.

    On a CPU, a model with under a million parameters runs on one thread, which is faster, unless
    `OMP_NUM_THREADS` is set.

    Args:
        config: A config from `load_config`. It is not modified.
        resume: A checkpoint to resume from. 'auto' resumes from the latest intact checkpoint in
            the work directory, or starts a new run if there is none. None uses `config.resume`.
            A job that Slurm has requeued always resumes from its own checkpoints.

    Returns:
        The runner. Its `model` attribute is the trained model.
    """
    if config.get('train_cfg') is None:
        raise InputError(f'{config.filename} is a test, with nothing to train. Use tools/test.py.')
    config = deepcopy(config)
    check_settings(config, unused=('test_',))
    _use_safe_checkpoint_hook(config)
    start = {key: config.get(key) for key in ('resume', 'load_from')}
    start['resume'] = bool(start['resume'])
    if config.model.get('init_cfg'):
        start['model.init_cfg'] = config.model.init_cfg
    checks = StartChecksHook()
    with our_run(), checks.explain_setup_errors(config.filename), _lock_run_folders(config):
        wants_resume = bool(resume or config.get('resume'))
        resume, damaged = _choose_resume_point(config, resume and str(resume))
        # With nothing to resume yet, `load_from` still applies: one command serves a requeued job.
        config.resume = resume is not None
        config.load_from = resume or config.get('load_from')
        if config.get('load_from') and config.model.get('init_cfg'):
            config.model.init_cfg = None  # It would be fetched only to be overwritten.
        runner = build_runner(config, checks)
        runner.register_hook(ResumeSettingsHook())
        if resume:
            setattr(runner, CONFIGURED_START, start)
        elif wants_resume and _has_saved_before(Path(config.work_dir)):
            runner.logger.warning(
                'There is no checkpoint to resume, so the run starts afresh. To continue an '
                'earlier run in this folder, name its checkpoint after --resume.'
            )
        for path in damaged:
            runner.logger.warning(f'{path} is cut short or damaged. Resuming from {resume}.')
        with limit_threads(runner.model):
            runner.train()
    return runner
