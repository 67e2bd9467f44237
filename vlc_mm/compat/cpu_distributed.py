"""Lets MMEngine train in several processes without a GPU. It assumes that each rank has one."""

from functools import wraps
from typing import Any
from unittest import mock

import torch
from mmengine import dist
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import runner


def init_dist_on_cpu(launcher: str, **options: Any) -> None:
    """Call MMEngine's `init_dist` with the gloo backend, and without selecting a CUDA device."""
    with mock.patch.object(torch.cuda, 'set_device'):
        dist.init_dist(launcher, **{**options, 'backend': 'gloo'})


def apply() -> bool:
    """Patch the runner's launcher and the DDP wrapper, on a machine with no accelerator."""
    if get_device() != 'cpu':
        return False
    stock_init = MMDistributedDataParallel.__init__

    @wraps(stock_init)
    def init_on_cpu(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **{**kwargs, 'device_ids': None})

    MMDistributedDataParallel.__init__ = init_on_cpu
    runner.init_dist = init_dist_on_cpu
    return True
