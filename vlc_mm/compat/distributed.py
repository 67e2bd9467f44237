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

from vlc_mm.compat.rendezvous import job_port, slurm_master
from vlc_mm.errors import InputError

_STARTERS = {
    'pytorch': ('RANK', 'tools/dist_train.sh or torchrun'),
    'slurm': ('SLURM_PROCID', 'srun'),
}


def _adopt_slurm_variables(port: int | None) -> None:
    environment = os.environ
    environment['MASTER_PORT'] = str(port or job_port())
    if not environment.get('MASTER_ADDR'):
        environment['MASTER_ADDR'] = slurm_master()
    environment['RANK'] = environment['SLURM_PROCID']
    environment['LOCAL_RANK'] = environment['SLURM_LOCALID']
    environment['WORLD_SIZE'] = environment.get('SLURM_STEP_NUM_TASKS', '1')


def device_index(local_rank: int, visible: int, bound_by_slurm: bool) -> int:
    if visible == 1 and bound_by_slurm:  # Every task then knows its own GPU as device 0.
        return 0
    if local_rank >= visible:
        raise InputError(
            f'Task {local_rank} of this node has no GPU of its own, since only {visible} are '
            'visible. Start as many tasks on a node as it has GPUs.'
        )
    return local_rank


def _init_dist(launcher: str, port: int | None = None, **options: Any) -> None:
    if launcher in _STARTERS and _STARTERS[launcher][0] not in os.environ:
        raise InputError(
            f'The {launcher} launcher did not start this process. '
            f'Start it with {_STARTERS[launcher][1]}, or drop --launcher.'
        )
    # torchrun and our scripts start ranks that all see the same devices.
    bound_by_slurm = launcher == 'slurm' or 'LOCAL_WORLD_SIZE' not in os.environ
    if launcher == 'slurm':
        _adopt_slurm_variables(port)
        launcher = 'pytorch'
    if get_device() == 'cpu':
        with mock.patch.object(torch.cuda, 'set_device'):
            init_dist(launcher, **{**options, 'backend': 'gloo'})
        return
    if launcher == 'pytorch' and get_device() == 'cuda':
        local_rank, visible = int(os.environ['LOCAL_RANK']), torch.cuda.device_count()
        os.environ['LOCAL_RANK'] = str(device_index(local_rank, visible, bound_by_slurm))
    init_dist(launcher, **options)


def apply() -> bool:
    runner.init_dist = _init_dist
    if get_device() == 'cpu':
        construct = MMDistributedDataParallel.__init__

        @wraps(construct)
        def construct_on_cpu(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **{**kwargs, 'device_ids': None})

        MMDistributedDataParallel.__init__ = construct_on_cpu
    return True
