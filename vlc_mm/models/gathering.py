"""Gathering tensors from all ranks with their gradient, for losses that compare across a batch."""

import torch
from mmengine.dist import all_gather_object, get_rank, get_world_size
from torch import Tensor


def all_gather_with_grad(tensors: list[Tensor], samples: list) -> tuple[list[Tensor], list]:
    """Concatenate the batches of all ranks, in the order of the ranks. Their sizes may differ.

    Only this rank's rows carry a gradient. The training loop averages the ranks' gradients,
    weighted by their batch sizes, so the gradient is scaled up here to make that average a sum.

    Args:
        tensors: This rank's tensors, each with the batch as its first axis.
        samples: One picklable item for each sample of this rank's batch.

    Returns:
        Each tensor with the rows of all ranks, and the items of all ranks.
    """
    if get_world_size() == 1:
        return tensors, samples
    ranks = all_gather_object(([tensor.detach().cpu() for tensor in tensors], samples))
    all_samples = [sample for _, rank_samples in ranks for sample in rank_samples]
    gathered = []
    for index, local in enumerate(tensors):
        rows = [rank_tensors[index].to(local) for rank_tensors, _ in ranks]
        # This is zero, and only carries the scaled gradient.
        carrier = (local - local.detach()) * len(all_samples) / len(samples)
        rows[get_rank()] = local.detach() + carrier
        gathered.append(torch.cat(rows))
    return gathered, all_samples
