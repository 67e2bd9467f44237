"""Losses over the batches of all ranks."""

import torch
from mmengine.dist import all_gather_object, get_rank, get_world_size
from torch import Tensor


def all_gather_with_grad(tensors: list[Tensor], samples: list) -> tuple[list[Tensor], list]:
    """Every rank's rows of each tensor, and every rank's `samples`, in the order of the ranks.

    Our rows carry the gradient, scaled to undo the loop's mean over ranks by their samples.
    """
    if get_world_size() == 1:
        return tensors, samples
    parts = all_gather_object(([own.detach().cpu() for own in tensors], samples))
    everyone, joined = [sample for _, part in parts for sample in part], []
    for index, own in enumerate(tensors):
        rows = [theirs[index].to(own) for theirs, _ in parts]
        rows[get_rank()] = own.detach() + (own - own.detach()) * len(everyone) / len(samples)
        joined.append(torch.cat(rows))
    return joined, everyone
