"""MMEngine's launchers and DDP wrapping assume that local rank n owns CUDA device n."""

import os
from functools import wraps
from typing import Any
from unittest import mock

import torch
from mmengine.device import get_device
from mmengine.dist import init_dist
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import runner

from vlc_mm.errors import InputError

_STARTERS = {'pytorch': ('RANK', 'torchrun'), 'slurm': ('SLURM_PROCID', 'srun')}


def _init_dist(launcher: str, **options: Any) -> None:
    if launcher in _STARTERS and _STARTERS[launcher][0] not in os.environ:
        raise InputError(
            f'The {launcher} launcher did not start this process. '
            f'Start it with {_STARTERS[launcher][1]}, or drop --launcher.'
        )
    if get_device() == 'cpu':
        with mock.patch.object(torch.cuda, 'set_device'):
            init_dist(launcher, **{**options, 'backend': 'gloo'})
        return
    if torch.cuda.device_count() == 1:
        # With one GPU bound to each task, every task knows its own as device 0.
        for variable in {'LOCAL_RANK', 'SLURM_LOCALID'} & set(os.environ):
            os.environ[variable] = '0'
    init_dist(launcher, **options)


def apply() -> None:
    runner.init_dist = _init_dist
    if get_device() != 'cpu':
        return
    construct = MMDistributedDataParallel.__init__

    @wraps(construct)
    def construct_on_cpu(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **{**kwargs, 'device_ids': None})

    MMDistributedDataParallel.__init__ = construct_on_cpu
