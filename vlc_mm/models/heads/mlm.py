"""The head for masked language modelling, or MLM (equation 3)."""

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.errors import require_fraction
from vlc_mm.models.heads.layers import build_mlm_transform, init_linear
from vlc_mm.models.heads.output import HeadOutput


@MODELS.register_module()
class VLCMLMHead(nn.Module):
    """The head for masked language modeling (MLM). It predicts masked tokens with a linear layer.

    Args:
        in_channels: The hidden size of the backbone. The task sets it.
        vocab_size: The number of token ids. The task sets it.
        mask_ratio: The probability that a token is chosen for prediction.
        whole_word: Choose whole words instead of single tokens.
        mask_share: The fraction of chosen tokens that are replaced with [MASK]. Half of the rest
            are replaced with random tokens, and half are unchanged. 0.8 gives BERT's 80/10/10 rule.
        transform: Apply BERT's dense layer, GELU and LayerNorm first, as the authors' code does.
        loss_weight: The weight of this head's loss.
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
        self.transform = build_mlm_transform(in_channels) if transform else nn.Identity()
        self.classifier = init_linear(nn.Linear(in_channels, vocab_size))

    def forward(self, states: Tensor) -> Tensor:
        """Compute logits `(..., vocab_size)` from hidden states `(..., D)`."""
        return self.classifier(self.transform(states))

    def score(self, states: Tensor, original_ids: Tensor) -> HeadOutput:
        """Compute each chosen token's loss and accuracy.

        Args:
            states: The hidden states `(N, D)` of the chosen tokens.
            original_ids: Their ids `(N,)` before they were masked.
        """
        return HeadOutput.from_logits(self(states), original_ids)
