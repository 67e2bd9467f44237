"""Trains a chain of configs, each from the weights of the one before, for `train --chain`."""

import os
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process
from mmengine.logging import print_log

from vlc_mm.engine.preemption import exit_if_preempted
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write
from vlc_mm.training.configs import load_config
from vlc_mm.training.runs import find_latest_checkpoint, train

_FINISHED_FILE = 'finished'


def list_stage_files(last: str) -> list[str]:
    """Follow `previous_stage` back from the config `last`. Return all files in training order."""
    files = [last]
    while previous := (config := load_config(files[0])).get('previous_stage'):
        file = previous if '::' in previous else str(Path(config.filename).parent / previous)
        if Path(file).stem in (Path(stage).stem for stage in files):
            raise InputError(f'The stages of {last} name {previous} twice. Check previous_stage.')
        files.insert(0, file)
    return files


def train_stages(configs: Sequence[Config], work_dir: str | Path) -> str:
    """Train the configs in order, each starting from the checkpoint of the one before.

    Running this again skips the stages that have finished, and resumes the others.

    Args:
        configs: The stages, first to last. They are not changed.
        work_dir: Each stage trains in a subfolder of this, named after its config file.

    Returns:
        The last stage's latest checkpoint.
    """
    checkpoint = None
    for number, config in enumerate(map(deepcopy, configs), 1):
        folder = Path(work_dir, Path(config.filename).stem)
        config.work_dir = str(folder)
        config.load_from = checkpoint or config.get('load_from')
        hook = config.get('default_hooks', {}).get('checkpoint') or {}
        if hook.get('out_dir'):  # MMEngine adds only the stage's name, which all chains share.
            hook['out_dir'] = os.path.join(hook['out_dir'], Path(work_dir).absolute().name)
        if number == len(configs):  # The last stage always resumes, so it can be made longer.
            train(config, 'auto')
        elif (folder / _FINISHED_FILE).is_file():
            message = f'Skipping the finished {folder}. To train it with other settings, remove it.'
            print_log(message, logger='current')
        else:
            runner = train(config, 'auto')
            if is_main_process():
                with atomic_write(folder / _FINISHED_FILE):
                    pass
            barrier()
            exit_if_preempted(runner)
        if (checkpoint := find_latest_checkpoint(config)[0]) is None:
            raise InputError(f'{folder} holds no checkpoint. Remove that folder to train it again.')
    return str(checkpoint)
