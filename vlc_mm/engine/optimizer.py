"""Fused AdamW, either with its full state on every rank or with the state sharded over them."""

from collections.abc import Iterable
from typing import Any

import torch
from mmengine.dist import broadcast_object_list, get_rank, get_world_size
from mmpretrain.registry import OPTIMIZERS
from torch.distributed.optim import ZeroRedundancyOptimizer

from vlc_mm.compat.old_torch import FUSED_ADAMW_DEVICES


def _merge_groups(params: Iterable) -> list[dict]:
    """Join the parameter groups whose settings are equal."""
    merged: dict[str, dict] = {}
    for entry in params:
        group = entry if isinstance(entry, dict) else {'params': [entry]}
        settings = {k: v for k, v in group.items() if k not in ('params', 'param_name')}
        key = repr(sorted(settings.items()))
        merged.setdefault(key, {**settings, 'params': []})['params'].extend(group['params'])
    return list(merged.values())


def _list_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group['params']]


def _can_fuse(groups: list[dict]) -> bool:
    return {p.device.type for group in groups for p in group['params']} <= FUSED_ADAMW_DEVICES


def _with_own_kernel(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Replace the stored `fused` flags, which suited the device and the torch that saved them."""
    groups = [dict(group, fused=optimizer.defaults['fused']) for group in state['param_groups']]
    return {**state, 'param_groups': groups}


@OPTIMIZERS.register_module()
class FusedAdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with the fused kernel if the device supports it.

    OpenMMLab's constructors put each parameter in a separate group, and fusing works only within a
    group. This class therefore merges the groups that have equal settings.

    Args:
        params: The parameters or parameter groups. The runner passes them.
        **kwargs: Arguments of `torch.optim.AdamW`, such as `lr`, `betas` and `weight_decay`.
    """

    def __init__(self, params: Iterable, **kwargs: Any) -> None:
        groups = _merge_groups(params)
        super().__init__(groups, **{'fused': _can_fuse(groups), **kwargs})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state, but keep this run's choice of whether to use the fused kernel."""
        super().load_state_dict(_with_own_kernel(self, state_dict))


class ZeroAdamW(ZeroRedundancyOptimizer):
    """AdamW under PyTorch's ZeRO, with the same state dict as an unsharded AdamW.

    PyTorch's own loading moves the step counts to the CPU, where a fused AdamW cannot use them.
    """

    def __init__(self, params: Iterable, **kwargs: Any) -> None:
        groups = _merge_groups(params)
        super().__init__(groups, torch.optim.AdamW, **{'fused': _can_fuse(groups), **kwargs})
        self._gathered: dict[int, dict] | None = None

    def _get_shard_indices(self) -> list[int]:
        """Return the index, among all parameters, of each one in this rank's shard."""
        index_of = {parameter: index for index, parameter in enumerate(_list_parameters(self))}
        return [index_of[parameter] for parameter in _list_parameters(self.optim)]

    def gather(self) -> None:
        """Collect the shards for one `state_dict` on rank 0. Every rank must call this."""
        indices = self._get_shard_indices()
        local_state = {
            indices[local]: {name: value.cpu() for name, value in state.items()}
            for local, state in self.optim.state_dict()['state'].items()
        }
        gathered: dict[int, dict] = {}
        # One rank at a time: gathering all at once would need room for every shard on one GPU.
        for rank in range(get_world_size()):
            shard = [local_state if rank == get_rank() else {}]
            broadcast_object_list(shard, src=rank)
            if get_rank() == 0:
                gathered.update(shard[0])
        self._gathered = gathered

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `gather` collected, and release it."""
        if self._gathered is None:
            raise RuntimeError('The shards were not gathered. Save through SafeCheckpointHook.')
        state, self._gathered = self._gathered, None
        return {**torch.optim.Optimizer.state_dict(self), 'state': dict(sorted(state.items()))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the group settings, and this rank's shard of an unsharded state."""
        settings = _with_own_kernel(self, {**state_dict, 'state': {}})
        torch.optim.Optimizer.load_state_dict(self, settings)
        stored = state_dict['state']
        shard = {j: stored[i] for j, i in enumerate(self._get_shard_indices()) if i in stored}
        self.optim.load_state_dict({**self.optim.state_dict(), 'state': shard})


@OPTIMIZERS.register_module(name='ShardedAdamW')
def build_sharded_adamw(params: Iterable, **kwargs: Any) -> torch.optim.Optimizer:
    """Build an AdamW whose state is divided among the ranks (PyTorch's ZeRO), to save GPU memory.

    A run can switch between this optimizer and `FusedAdamW` when it resumes. With one rank, the
    two are identical.

    Args:
        params: The parameters or parameter groups. The runner passes them.
        **kwargs: Arguments of `torch.optim.AdamW`, such as `lr`, `betas` and `weight_decay`.
    """
    return (ZeroAdamW if get_world_size() > 1 else FusedAdamW)(params, **kwargs)
