"""Trains a config after the stages that it builds on."""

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
from vlc_mm.training.runs import latest_checkpoint, train

_FINISHED = 'finished'


def stage_files(last: str) -> list[str]:
    """`last` and what leads to it by each config's `previous_stage`, in the order of training."""
    files = [last]
    while previous := (config := load_config(files[0])).get('previous_stage'):
        file = previous if '::' in previous else str(Path(config.filename).parent / previous)
        if Path(file).stem in (Path(each).stem for each in files):
            raise InputError(f'The stages of {last} name {previous} twice. Check previous_stage.')
        files.insert(0, file)
    return files


def train_stages(configs: Sequence[Config], work_dir: str | Path) -> str:
    """Each trains in a subfolder, and resumes there. Returns the last one's checkpoint."""
    checkpoint = None
    for place, config in enumerate(map(deepcopy, configs), 1):
        folder = Path(work_dir, Path(config.filename).stem)
        config.work_dir, config.load_from = str(folder), checkpoint or config.get('load_from')
        saver = config.get('default_hooks', {}).get('checkpoint') or {}
        if saver.get('out_dir'):  # MMEngine adds only the stage's name, which all chains share.
            saver['out_dir'] = os.path.join(saver['out_dir'], Path(work_dir).absolute().name)
        if place == len(configs):  # It always resumes, so that it can be made longer.
            train(config, 'auto')
        elif (folder / _FINISHED).is_file():
            message = f'Skipping the finished {folder}. To train it with other settings, remove it.'
            print_log(message, logger='current')
        else:
            runner = train(config, 'auto')
            if is_main_process():
                with atomic_write(folder / _FINISHED):
                    pass
            barrier()
            exit_if_preempted(runner)
        if (checkpoint := latest_checkpoint(config)[0]) is None:
            raise InputError(f'{folder} holds no checkpoint. Remove that folder to train it again.')
    return str(checkpoint)
