"""The optimal transport distance between words and patches, for the word-patch alignment loss."""

import torch
from torch import Tensor

from vlc_mm.ops.affinity import cosine_affinity


def compute_transport_distance(
    words: Tensor, patches: Tensor, word_mask: Tensor, beta: float = 0.5, iterations: int = 50
) -> Tensor:
    """Compute the cost of moving each text's words onto its image's patches.

    A unit of mass costs 1 - cosine to move. The transport plan comes from inexact proximal point
    iterations (IPOT), and carries no gradient.

    Args:
        words: The tokens' hidden states `(B, T, D)`.
        patches: The patches' hidden states `(B, P, D)`.
        word_mask: Booleans `(B, T)`, true on the tokens that carry mass.
        beta: IPOT's proximal weight. Lower values sharpen the plan in fewer iterations.
        iterations: The number of IPOT steps.

    Returns:
        Distances `(B,)` in 0..2.
    """
    with torch.autocast(words.device.type, enabled=False):
        cost = 1 - cosine_affinity(words, patches)
        with torch.no_grad():
            word_mass = (word_mask / word_mask.sum(dim=1, keepdim=True).clamp(min=1))[..., None]
            kernel = (-cost / beta).exp()
            plan, word_scale = word_mask[..., None].to(cost), word_mass
            eps = torch.finfo(cost.dtype).tiny ** 0.5
            for _ in range(iterations):
                plan = plan * kernel
                patch_mass = (word_scale.mT.to(cost) @ plan).clamp(min=eps)
                plan = plan / (patch_mass * patches.shape[1])
                word_scale = word_mass / plan.sum(dim=2, keepdim=True).clamp(min=eps)
                plan = plan * word_scale
        return (cost * plan).sum(dim=(1, 2))
