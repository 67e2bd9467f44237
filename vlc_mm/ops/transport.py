"""Optimal transport between words and patches."""

import torch
from torch import Tensor

from vlc_mm.ops.affinity import cosine_affinity


def transport_distance(
    words: Tensor, patches: Tensor, word_mask: Tensor, beta: float = 0.5, iterations: int = 50
) -> Tensor:
    """The cost `(B,)` of moving `words` `(B, T, D)` onto `patches` `(B, P, D)`, at 1 - cosine.

    The plan comes from inexact proximal point iterations (IPOT), and carries no gradient.
    """
    with torch.autocast(words.device.type, enabled=False):
        cost = 1 - cosine_affinity(words, patches)
        with torch.no_grad():
            word_mass = (word_mask / word_mask.sum(dim=1, keepdim=True).clamp(min=1))[..., None]
            kernel, plan, scale = (-cost / beta).exp(), word_mask[..., None].to(cost), word_mass
            tiny = torch.finfo(cost.dtype).tiny ** 0.5
            for _ in range(iterations):
                plan = plan * kernel
                reaching = (scale.mT.to(cost) @ plan).clamp(min=tiny)
                plan = plan / (reaching * patches.shape[1])
                scale = word_mass / plan.sum(dim=2, keepdim=True).clamp(min=tiny)
                plan = plan * scale
        return (cost * plan).sum(dim=(1, 2))
