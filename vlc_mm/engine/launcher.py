"""Joins the process group of a distributed run. In our runs it replaces MMEngine's `init_dist`.

Unlike MMEngine's, it gives each Slurm job a port of its own, and does not assume that local rank n
sees its GPU as device n.
"""

import os
from typing import Any

import torch
from mmengine import dist
from mmengine.config import Config
from mmengine.device import get_device

from vlc_mm.compat.cpu_distributed import init_dist_on_cpu
from vlc_mm.compat.forking import delay_forks
from vlc_mm.engine.gpu_checks import (
    require_allotted_gpus,
    require_working_gpu,
    require_working_group,
)
from vlc_mm.errors import InputError
from vlc_mm.slurm import choose_master_port, find_master_address

_RANK_VARIABLES = {'pytorch': 'RANK', 'slurm': 'SLURM_PROCID'}
_START_COMMANDS = {'pytorch': 'tools/dist_train.sh or torchrun', 'slurm': 'srun'}


def _translate_slurm_variables(port: int | None) -> None:
    """Set the variables that torchrun would set, from those of srun."""
    os.environ['MASTER_PORT'] = str(port or choose_master_port())
    os.environ['MASTER_ADDR'] = os.environ.get('MASTER_ADDR') or find_master_address()
    os.environ['RANK'] = os.environ['SLURM_PROCID']
    os.environ['LOCAL_RANK'] = os.environ['SLURM_LOCALID']
    os.environ['WORLD_SIZE'] = os.environ.get('SLURM_STEP_NUM_TASKS', '1')


def choose_device_index(local_rank: int, num_visible: int, bound_by_slurm: bool) -> int:
    """Return the index of the CUDA device that this rank should use.

    Args:
        local_rank: The rank's index on its node.
        num_visible: How many GPUs the rank sees.
        bound_by_slurm: Whether Slurm may have given each task a GPU that only this task sees.

    Raises:
        InputError: If the node has more ranks than GPUs.
    """
    if num_visible == 1 and bound_by_slurm:
        return 0
    if local_rank >= num_visible:
        raise InputError(
            f'Task {local_rank} of this node has no GPU of its own, since only {num_visible} are '
            'visible. Start as many tasks on a node as it has GPUs.'
        )
    return local_rank


def init_dist(launcher: str, port: int | None = None, **options: Any) -> None:
    """Select this rank's device and initialize the default process group.

    Args:
        launcher: What started the process: 'pytorch', 'slurm' or 'mpi'.
        port: The port of rank 0 under the 'slurm' launcher. By default it follows from the job.
        **options: The rest of the config's `env_cfg.dist_cfg`, for MMEngine's `init_dist`.

    Raises:
        InputError: If `launcher` did not start this process, or if its GPU or the group does not
            work.
    """
    if launcher in _RANK_VARIABLES and _RANK_VARIABLES[launcher] not in os.environ:
        raise InputError(
            f'The {launcher} launcher did not start this process. '
            f'Start it with {_START_COMMANDS[launcher]}, or drop --launcher.'
        )
    require_allotted_gpus(strict=True)
    # torchrun and our scripts set LOCAL_WORLD_SIZE, and their ranks all see the same devices.
    bound_by_slurm = launcher == 'slurm' or 'LOCAL_WORLD_SIZE' not in os.environ
    if launcher == 'slurm':
        _translate_slurm_variables(port)
        launcher = 'pytorch'
    if launcher == 'pytorch' and get_device() == 'cuda':
        local_rank = int(os.environ['LOCAL_RANK'])
        index = choose_device_index(local_rank, torch.cuda.device_count(), bound_by_slurm)
        os.environ['LOCAL_RANK'] = str(index)
        torch.cuda.set_device(index)
        require_working_gpu()
    initialize = init_dist_on_cpu if get_device() == 'cpu' else dist.init_dist
    initialize(launcher, **options)
    delay_forks()
    require_working_group()


def set_up_devices(config: Config) -> None:
    """Check this process's device and, under a launcher, join the other ranks."""
    if config.get('launcher', 'none') != 'none' and not dist.is_distributed():
        init_dist(config.launcher, **config.get('env_cfg', {}).get('dist_cfg', {}))
    elif get_device() == 'cuda':
        require_working_gpu()
