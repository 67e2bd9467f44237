"""Trains a chain of configs, each from the weights of the one before, for `train --chain`."""

import gc
import logging
import os
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process
from mmengine.logging import print_log

from vlc_mm.checkpoints.latest import BEST, read_pointer
from vlc_mm.engine.config_changes import compare_training
from vlc_mm.engine.preemption import exit_if_preempted
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write
from vlc_mm.training.configs import load_config
from vlc_mm.training.runs import find_latest_checkpoint, get_checkpoint_hook, train

# It marks a finished stage, and holds that stage's flattened config.
_FINISHED_FILE = 'finished'
_LENGTH_SETTINGS = {'train_cfg.max_iters', 'train_cfg.max_epochs'}


def list_stage_files(last: str) -> list[str]:
    """Follow `previous_stage` back from the config `last`. Return all files in training order."""
    files = [last]
    while previous := (config := load_config(files[0])).get('previous_stage'):
        file = previous if '::' in previous else str(Path(config.filename).parent / previous)
        if Path(file).stem in (Path(stage).stem for stage in files):
            raise InputError(f'The stages of {last} name {previous} twice. Check previous_stage.')
        files.insert(0, file)
    return files


def _check_finished_stage(config: Config, later: Sequence[Config]) -> None:
    """Refuse to reuse a stage that finished with other settings than `config` now has."""
    marker = Path(config.work_dir, _FINISHED_FILE)
    if not marker.is_file() or not marker.stat().st_size:  # Older releases left the file empty.
        return
    changes = compare_training(marker.read_text('utf-8'), config.pretty_text)
    if not changes:
        return
    message = f'{config.work_dir} was finished with other settings: {", ".join(changes.values())}.'
    # `--cfg-options` reaches every stage, and is also how the last one is made longer.
    if changes.keys() <= _LENGTH_SETTINGS:
        print_log(f'{message} It is used as it is.', logger='current', level=logging.WARNING)
        return
    folders = ', '.join(stage.work_dir for stage in [config, *later])
    raise InputError(
        f'{message} To train it again, give another --work-dir or move away {folders}. To keep its '
        f'weights, delete {marker}.'
    )


def train_stages(configs: Sequence[Config], work_dir: str | Path) -> str:
    """Train the configs in order, each starting from the checkpoint of the one before.

    Running this again skips the stages that have finished, and resumes the others.

    Args:
        configs: The stages, first to last. They are not changed.
        work_dir: Each stage trains in a subfolder of this, named after its config file.

    Returns:
        The last stage's latest checkpoint.

    Raises:
        InputError: Before anything is trained, if a finished stage's settings have changed.
    """
    stages = [deepcopy(config) for config in configs]
    for config in stages:
        config.work_dir = str(Path(work_dir, Path(config.filename).stem))
        hook = get_checkpoint_hook(config)
        if hook.get('out_dir'):  # MMEngine adds only the stage's name, which all chains share.
            hook['out_dir'] = os.path.join(hook['out_dir'], Path(work_dir).absolute().name)
    for number, config in enumerate(stages[:-1], 1):
        _check_finished_stage(config, stages[number:])
    checkpoint, start, is_retrained = None, None, False
    for config in stages:
        marker, settings = Path(config.work_dir, _FINISHED_FILE), config.pretty_text
        config.load_from = start or config.get('load_from')
        if is_retrained and find_latest_checkpoint(config)[0]:
            message = (
                f'{config.work_dir} began from other weights than the stage before it now has. To '
                'train it from the new ones, move that folder away.'
            )
            print_log(message, logger='current', level=logging.WARNING)
        if config is stages[-1]:  # The last stage always resumes, so it can be made longer.
            train(config, 'auto')
        elif marker.is_file():
            print_log(f'Skipping the finished {config.work_dir}.', logger='current')
            is_retrained = False
        else:
            before = find_latest_checkpoint(config)[0]
            runner = train(config, 'auto')
            is_retrained = before != find_latest_checkpoint(config)[0]
            if is_main_process():
                with atomic_write(marker) as file:
                    file.write(f'format_version = 1\n{settings}'.encode())
            barrier()
            exit_if_preempted(runner)
            # A runner is full of cycles, so its GPU memory and its workers would outlive it.
            del runner
            gc.collect()
        if (checkpoint := find_latest_checkpoint(config)[0]) is None:
            raise InputError(f'{config.work_dir} holds no checkpoint. Remove it to train it again.')
        start = read_pointer(Path(config.work_dir), BEST) or checkpoint
    return str(checkpoint)
