"""Copying tensors between the host and a GPU without stalling either more than is needed."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Move a tensor to `device`, without waiting for that device's queued work."""
    if tensor.is_cpu and torch.device(device).type == 'cuda':
        tensor = tensor.contiguous().pin_memory()  # Only then is the copy asynchronous.
    return tensor.to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Move tensors of one dtype and device to the CPU in one copy, since each copy waits."""
    if not tensors or tensors[0].is_cpu:
        return list(tensors)
    joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    # A view would keep all the others in memory.
    return [part.view(tensor.shape).clone() for part, tensor in zip(parts, tensors, strict=True)]
