"""A contrastive head, as in CLIP, that embeds images and texts separately.

Retrieval uses the embeddings to shortlist the pairs that the backbone then scores together.
Pretraining can use the loss to align the two stems.
"""

import math
from collections.abc import Sequence

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.models.gathering import all_gather_with_grad
from vlc_mm.ops.transfer import to_device

_MAX_LOG_SCALE = math.log(100)
_MOMENTUM = 0.1
IMAGE, TEXT = 0, 1


def _masked_mean(states: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return states.mean(dim=1)
    return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


@MODELS.register_module()
class VLCContrastiveHead(nn.Module):
    """Maps the mean hidden state of a separately encoded image or text to a unit vector.

    Before normalization, the head subtracts each modality's mean embedding. The loss uses the batch
    mean, and `embed` uses a running mean. This centering is needed because an encoder that was
    never trained on texts without images gives all texts nearly the same hidden state. Their cosine
    similarities would otherwise hardly differ.

    Args:
        in_channels: The width of the backbone's hidden states.
        width: The size of an embedding.
        temperature: The initial value of the learned softmax temperature.
        loss_weight: The factor on this head's loss, which the task applies.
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
        """The inverse temperature `(1,)`, at most 100, which turns a cosine into a logit."""
        return self.log_scale.clamp(max=_MAX_LOG_SCALE).exp()

    def project(self, side: int, states: Tensor, mask: Tensor | None) -> Tensor:
        """Average and project hidden states. Pass the result `(B, width)` to `embed` or `loss`.

        Args:
            side: `IMAGE` or `TEXT`.
            states: The hidden states `(B, L, in_channels)` of that modality alone.
            mask: Booleans `(B, L)`, false on padding, or None if there is no padding.
        """
        with torch.autocast(states.device.type, enabled=False):
            return self.sides[side](_masked_mean(states.to(self.centres.dtype), mask))

    def embed(self, side: int, projected: Tensor) -> Tensor:
        """Turn the output of `project` for `side` into centred unit vectors `(B, width)`."""
        return F.normalize(projected - self.centres[side], dim=-1)

    def loss(self, images: Tensor, texts: Tensor, pairs: Sequence[tuple[str, str]]) -> Tensor:
        """Compute the symmetric InfoNCE loss, a scalar, over the batches of all ranks.

        In training mode, this also updates the running means.

        Args:
            images: The projected images `(B, width)`.
            texts: The projected texts `(B, width)`, where text i matches image i.
            pairs: An identifier of the image and of the text in each pair. An image and a text that
                are paired anywhere in the batch are not used as negatives of each other.
        """
        [both], pairs = all_gather_with_grad([torch.stack([images, texts], dim=1)], list(pairs))
        centres = both.mean(dim=0)
        if self.training:
            self.centres.lerp_(centres.detach().where(centres.isfinite(), self.centres), _MOMENTUM)
        images, texts = F.normalize(both - centres, dim=-1).unbind(1)
        positives = set(pairs)
        matches = [[(image, text) in positives for _, text in pairs] for image, _ in pairs]
        false_negatives = torch.tensor(matches).fill_diagonal_(False)
        with torch.autocast(both.device.type, enabled=False):
            logits = self.scale * images @ texts.T
        logits = logits.masked_fill(to_device(false_negatives, logits.device), -torch.inf)
        labels = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
