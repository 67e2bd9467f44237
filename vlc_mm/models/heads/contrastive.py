"""Separate embeddings of images and texts, which shortlist pairs for the cross-encoder."""

import math
from collections.abc import Sequence

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.models.gathering import all_gather_with_grad

_SHARPEST = math.log(100)
_MOMENTUM = 0.1
IMAGE, TEXT = 0, 1


def _mean(states: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return states.mean(dim=1)
    return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


@MODELS.register_module()
class VLCContrastiveHead(nn.Module):
    """Projects the mean state of an image alone, or of a text alone, to a unit vector.

    Each side is centred first. An encoder that never saw texts alone gives them all nearly the
    same state, and their cosines would hardly differ.

    Args:
        width: The size of the joint space.
        temperature: Its starting value; it is learned.
    """

    centres: Tensor

    def __init__(
        self,
        in_channels: int,
        width: int = 256,
        temperature: float = 0.07,
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        self.sides = nn.ModuleList(nn.Linear(in_channels, width, bias=False) for _ in range(2))
        self.log_scale = nn.Parameter(torch.tensor([-math.log(temperature)]))
        self.register_buffer('centres', torch.zeros(2, width))

    @property
    def scale(self) -> Tensor:
        """What turns a cosine into a logit."""
        return self.log_scale.clamp(max=_SHARPEST).exp()

    def project(self, side: int, states: Tensor, mask: Tensor | None) -> Tensor:
        """`(B, width)` from the `states` `(B, N, D)` of `IMAGE` or `TEXT`."""
        with torch.autocast(states.device.type, enabled=False):
            return self.sides[side](_mean(states.to(self.centres.dtype), mask))

    def embed(self, side: int, projected: Tensor) -> Tensor:
        return F.normalize(projected - self.centres[side], dim=-1)

    def loss(self, images: Tensor, texts: Tensor, pairs: Sequence[tuple[str, str]]) -> Tensor:
        """InfoNCE both ways over the projections of all ranks. `pairs` names each (image, text).

        A pair that occurs anywhere in the batch is no negative.
        """
        [both], pairs = all_gather_with_grad([torch.stack([images, texts], dim=1)], list(pairs))
        centres = both.mean(dim=0)
        if self.training:
            self.centres.lerp_(centres.detach().where(centres.isfinite(), self.centres), _MOMENTUM)
        images, texts = F.normalize(both - centres, dim=-1).unbind(1)
        known = set(pairs)
        true = torch.tensor([[(image, text) in known for _, text in pairs] for image, _ in pairs])
        with torch.autocast(both.device.type, enabled=False):
            logits = self.scale * images @ texts.T
        logits = logits.masked_fill(true.fill_diagonal_(False).to(logits.device), -torch.inf)
        labels = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
