"""Image-text matching (equation 5)."""

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.errors import require_fraction
from vlc_mm.models.heads.output import HeadOutput


def build_pooler(width: int, wanted: bool) -> nn.Module:
    """BERT's dense layer and tanh, or nothing."""
    return nn.Sequential(nn.Linear(width, width), nn.Tanh()) if wanted else nn.Identity()


@MODELS.register_module()
class VLCITMHead(nn.Module):
    """Tells from [CLS] whether a pair is mismatched (class 0) or matched (class 1).

    Args:
        swap_ratio: The probability that a pair is made a mismatch.
        pooler: Put BERT's dense layer and tanh first, as the authors' release does.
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
        self.classifier = nn.Linear(in_channels, 2)
        nn.init.normal_(self.classifier.weight, std=0.02)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, cls_states: Tensor) -> Tensor:
        return self.classifier(self.pooler(cls_states))

    def score(self, cls_states: Tensor, matched: Tensor) -> HeadOutput:
        """Score [CLS] states `(B, D)` against booleans `(B,)`."""
        return HeadOutput.of_classes(self(cls_states), matched.long())

    def score_against(self, matched: Tensor, mismatched: Tensor, image_rows: Tensor) -> HeadOutput:
        """Each image's loss and accuracy over its own pair and its false ones.

        The false pairs together weigh `swap_ratio`, so their number does not shift the threshold.

        Args:
            matched: The [CLS] states `(B, D)` of the true pairs.
            mismatched: Those `(N, D)` of the false pairs, whose images are `image_rows` `(N,)`.
        """
        own_rows = torch.arange(len(matched), device=image_rows.device)
        rows, states = torch.cat([own_rows, image_rows]), torch.cat([matched, mismatched])
        is_matched = torch.arange(len(rows), device=rows.device) < len(matched)
        pairs = self.score(states, is_matched)
        zeros = pairs.losses.new_zeros(len(matched))
        false_counts = zeros.index_add(0, rows, (~is_matched).to(zeros)).clamp(min=1)
        weights = (self.swap_ratio / false_counts[rows]).masked_fill(
            is_matched, 1 - self.swap_ratio
        )
        losses, correct = (zeros.index_add(0, rows, weights * v) for v in vars(pairs).values())
        return HeadOutput(losses, correct)
