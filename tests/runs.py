"""Whole runs in processes of their own, forked from one that has already imported everything."""

import copy
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import torch

from tests.support import PRETRAIN, scene_options, skip_overheads
from vlc_mm.apis import load_config
from vlc_mm.checkpoints import read_checkpoint

_CONTEXT = multiprocessing.get_context('forkserver')
_CONTEXT.set_forkserver_preload(['vlc_mm.apis', 'pytest', 'torch._dynamo'])
# SGD, because Adam would hide a wrongly scaled gradient.
SGD = dict(_delete_=True, type='SGD', lr=0.05, momentum=0.9)
NO_VALIDATION = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)


def write_config(folder, scenes, base=PRETRAIN, hooks=(), **options):
    """A short run that draws masks, augmentation and dropped paths. `a__b` stands for `a.b`."""
    settings = {
        'load_from': None,
        'work_dir': str(folder),
        'train_cfg.max_iters': 6,
        'train_cfg.global_batch_size': 8,
        'train_dataloader.batch_size': 4,
        'model.backbone.drop_path_rate': 0.2,
        'default_hooks.checkpoint.interval': 2,
        'default_hooks.logger.interval': 1,
        'custom_hooks': list(hooks),
        **{key.replace('__', '.'): value for key, value in options.items()},
    }
    config = load_config(base, scene_options(scenes, **copy.deepcopy(settings)))
    config.custom_imports.imports.append('tests.hooks')
    jitter = dict(type='ColorJitter', brightness=0.3, contrast=0.3)
    config.train_dataloader.dataset.pipeline.insert(1, jitter)
    folder.mkdir(exist_ok=True)
    config.dump(folder / 'config.py')
    return folder / 'config.py'


def _run(arguments, variables, output):
    from vlc_mm.cli import main

    os.setsid()
    skip_overheads()
    os.environ.update(variables)
    os.chdir(variables.get('PWD', '.'))
    tempfile.tempdir = None
    torch.set_num_threads(1)
    file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    sys.exit(main(arguments))


class Job:
    def __init__(self, command, config, *flags, ranks=1, variables=lambda rank: {}, output=None):
        with socket.socket() as probe:
            probe.bind(('127.0.0.1', 0))
            port = probe.getsockname()[1]
        self.file = output or config.with_name('output.txt')
        self.file.write_text('')
        launcher = ['--launcher', 'pytorch'] * (ranks > 1)
        arguments = [command, *map(str, [config, *flags] if config else flags), *launcher]
        self.processes = []
        for rank in range(ranks):
            place = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, MASTER_PORT=port)
            place.update(MASTER_ADDR='127.0.0.1', **variables(rank))
            environment = {name: str(value) for name, value in place.items()}
            process = _CONTEXT.Process(target=_run, args=(arguments, environment, self.file))
            process.start()
            self.processes.append(process)

    @property
    def output(self):
        return self.file.read_text()

    def kill(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()

    def ends_with(self, status=0):
        try:
            for process in self.processes:
                process.join(240)
            codes = [process.exitcode for process in self.processes]
        finally:
            self.kill()
        assert set(codes) == {status}, f'{codes}\n{self.output[-4000:]}'
        return self.output


def call_in_process(function, *arguments):
    """Return the result of a function that must have a process to itself."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(function, *arguments).result()


def wait_until(condition, seconds=240, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, 'it never happened'
        time.sleep(pause)


def weights(folder, update=6):
    return dict(read_checkpoint(str(folder / f'iter_{update}.pth'))['state_dict'])


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def logged(folder):
    file = sorted(folder.glob('*/vis_data/scalars.json'))[-1]
    return [json.loads(line) for line in file.read_text().splitlines()]
