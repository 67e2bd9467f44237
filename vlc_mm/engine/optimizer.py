"""AdamW with as few kernel launches as its settings allow, whole or sharded over the ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from mmengine.dist import broadcast_object_list, get_rank, get_world_size
from mmpretrain.registry import OPTIMIZERS
from torch.distributed.optim import ZeroRedundancyOptimizer

from vlc_mm.compat.old_torch import FUSED_ADAMW_DEVICES


def _merged(params: Iterable) -> list[dict]:
    merged: dict[str, dict] = {}
    for entry in params:
        group = entry if isinstance(entry, dict) else {'params': [entry]}
        settings = {k: v for k, v in group.items() if k not in ('params', 'param_name')}
        key = repr(sorted(settings.items()))
        merged.setdefault(key, {**settings, 'params': []})['params'].extend(group['params'])
    return list(merged.values())


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group['params']]


def _can_fuse(groups: list[dict]) -> bool:
    return {p.device.type for group in groups for p in group['params']} <= FUSED_ADAMW_DEVICES


@OPTIMIZERS.register_module()
class FusedAdamW(torch.optim.AdamW):
    """OpenMMLab's constructors make a group of each parameter, and fusing works within a group.

    This joins the groups whose settings are equal.
    """

    def __init__(self, params: Iterable, **kwargs: Any) -> None:
        groups = _merged(params)
        super().__init__(groups, **{'fused': _can_fuse(groups), **kwargs})


class ZeroAdamW(ZeroRedundancyOptimizer):
    """PyTorch's ZeRO, with a state dict that is exactly an unsharded AdamW's.

    PyTorch's own loading moves the step counts to the host, where a fused AdamW cannot use them.
    """

    def __init__(self, params: Iterable, **kwargs: Any) -> None:
        groups = _merged(params)
        super().__init__(groups, torch.optim.AdamW, **{'fused': _can_fuse(groups), **kwargs})
        self._gathered: dict[int, dict] | None = None

    def _own_indices(self) -> list[int]:
        index_of = {parameter: index for index, parameter in enumerate(_parameters(self))}
        return [index_of[parameter] for parameter in _parameters(self.optim)]

    def gather(self) -> None:
        """Collect the shards for one `state_dict` on rank 0. Every rank must call this."""
        indices = self._own_indices()
        own = {
            indices[local]: {name: value.cpu() for name, value in state.items()}
            for local, state in self.optim.state_dict()['state'].items()
        }
        gathered: dict[int, dict] = {}
        # All at once, NCCL would need the largest shard's room on one GPU for every rank.
        for rank in range(get_world_size()):
            shard = [own if rank == get_rank() else {}]
            broadcast_object_list(shard, src=rank)
            if get_rank() == 0:
                gathered.update(shard[0])
        self._gathered = gathered

    def state_dict(self) -> dict[str, Any]:
        if self._gathered is None:
            raise RuntimeError('The shards were not gathered. Save through SafeCheckpointHook.')
        state, self._gathered = self._gathered, None
        return {**torch.optim.Optimizer.state_dict(self), 'state': dict(sorted(state.items()))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        torch.optim.Optimizer.load_state_dict(self, {**state_dict, 'state': {}})
        stored = state_dict['state']
        own = {local: stored[i] for local, i in enumerate(self._own_indices()) if i in stored}
        self.optim.load_state_dict({**self.optim.state_dict(), 'state': own})


@OPTIMIZERS.register_module(name='ShardedAdamW')
def sharded_adamw(params: Iterable, **kwargs: Any) -> torch.optim.Optimizer:
    """`FusedAdamW` whose moments are divided among the ranks. Checkpoints serve either."""
    return (ZeroAdamW if get_world_size() > 1 else FusedAdamW)(params, **kwargs)
