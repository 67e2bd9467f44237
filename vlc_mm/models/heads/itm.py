"""The head for image-text matching, or ITM (equation 5)."""

from typing import cast

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.errors import require_fraction
from vlc_mm.models.heads.layers import init_linear
from vlc_mm.models.heads.output import HeadOutput


def build_pooler(width: int, enabled: bool) -> nn.Module:
    """Build BERT's pooler, a dense layer and tanh, or an identity if it is not `enabled`."""
    return nn.Sequential(nn.Linear(width, width), nn.Tanh()) if enabled else nn.Identity()


@MODELS.register_module()
class VLCITMHead(nn.Module):
    """The head for image-text matching (ITM). It classifies a pair from its [CLS] token.

    Class 0 is a mismatched pair, and class 1 is a matching pair.

    Args:
        in_channels: The hidden size of the backbone. The task sets it.
        swap_ratio: The probability that pretraining replaces a caption with a negative caption.
        pooler: Apply BERT's dense layer and tanh first, as the authors' code does.
        loss_weight: The weight of this head's loss.
    """

    def __init__(
        self,
        in_channels: int,
        swap_ratio: float = 0.5,
        pooler: bool = False,
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.swap_ratio = require_fraction('itm_head.swap_ratio', swap_ratio)
        self.loss_weight = loss_weight
        self.pooler = build_pooler(in_channels, pooler)
        self.classifier = init_linear(nn.Linear(in_channels, 2))

    def forward(self, cls_states: Tensor) -> Tensor:
        """Compute logits `(B, 2)` from the hidden states `(B, D)` of [CLS]."""
        return self.classifier(self.pooler(cls_states))

    def score(self, cls_states: Tensor, matched: Tensor) -> HeadOutput:
        """Compute each pair's loss and accuracy.

        Args:
            cls_states: The hidden states `(B, D)` of [CLS].
            matched: Booleans `(B,)`, true where the text belongs to the image.
        """
        return HeadOutput.from_logits(self(cls_states), matched.long())

    def score_against(self, matched: Tensor, mismatched: Tensor, image_rows: Tensor) -> HeadOutput:
        """Compute each image's loss and accuracy, as a weighted mean over its pairs.

        An image's mismatched pairs have a total weight of `swap_ratio`, and its matched pair has
        the weight `1 - swap_ratio`. The number of negatives therefore does not shift the decision
        threshold.

        Args:
            matched: The hidden states `(B, D)` of [CLS] in each image's matched pair.
            mismatched: The hidden states `(N, D)` of [CLS] in the mismatched pairs.
            image_rows: The index `(N,)` of each mismatched pair's image.
        """
        rows = torch.cat([torch.arange(len(matched), device=image_rows.device), image_rows])
        is_matched = torch.arange(len(rows), device=rows.device) < len(matched)
        pairs = self.score(torch.cat([matched, mismatched]), is_matched)
        zeros = pairs.losses.new_zeros(len(matched))
        num_negatives = zeros.index_add(0, rows, (~is_matched).to(zeros)).clamp(min=1)
        weights = self.swap_ratio / num_negatives[rows]
        weights = weights.masked_fill(is_matched, 1 - self.swap_ratio)
        losses = zeros.index_add(0, rows, weights * pairs.losses)
        return HeadOutput(losses, zeros.index_add(0, rows, weights * cast(Tensor, pairs.correct)))
