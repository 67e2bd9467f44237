"""Masked language modelling (equation 3)."""

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.errors import require_fraction
from vlc_mm.models.backbones.embeddings import BERT_NORM_EPS
from vlc_mm.models.heads.output import HeadOutput


@MODELS.register_module()
class VLCMLMHead(nn.Module):
    """Predicts masked tokens with a linear layer.

    Args:
        mask_ratio: The probability that a token is chosen.
        whole_word: Choose words, with all their pieces.
        mask_share: The share of chosen tokens that become [MASK]. Half of the rest become random
            tokens and half stay: 0.8 gives BERT's rule.
        transform: Put BERT's dense layer, GELU and LayerNorm first, as the authors' release does.
    """

    def __init__(
        self,
        in_channels: int,
        vocab_size: int,
        mask_ratio: float = 0.15,
        whole_word: bool = False,
        mask_share: float = 1.0,
        transform: bool = False,
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.mask_ratio = require_fraction('mlm_head.mask_ratio', mask_ratio)
        self.mask_share = require_fraction('mlm_head.mask_share', mask_share, closed=True)
        self.whole_word = whole_word
        self.loss_weight = loss_weight
        self.transform: nn.Module = nn.Identity()
        if transform:
            norm = nn.LayerNorm(in_channels, eps=BERT_NORM_EPS)
            self.transform = nn.Sequential(nn.Linear(in_channels, in_channels), nn.GELU(), norm)
        self.classifier = nn.Linear(in_channels, vocab_size)
        nn.init.normal_(self.classifier.weight, std=0.02)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, states: Tensor) -> Tensor:
        return self.classifier(self.transform(states))

    def score(self, states: Tensor, original_ids: Tensor) -> HeadOutput:
        """Score the states `(N, D)` of masked tokens against their ids `(N,)`."""
        return HeadOutput.of_classes(self(states), original_ids)
