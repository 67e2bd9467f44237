"""The classification heads of VQA and NLVR2, each a two-layer MLP (appendix B)."""

import math

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.models.heads.layers import init_linear
from vlc_mm.text.answer_lists import STANDARD_COUNT


class _MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, classes: int, bias: float = 0.0) -> None:
        super().__init__()
        first, last = nn.Linear(inputs, hidden), nn.Linear(hidden, classes)
        self.layers = nn.Sequential(first, nn.LayerNorm(hidden), nn.GELU(), last)
        init_linear(first)
        init_linear(last, bias)

    def forward(self, states: Tensor) -> Tensor:
        """Compute the logits `(B, classes)` of hidden states `(B, inputs)`."""
        return self.layers(states)


@MODELS.register_module()
class VLCVQAHead(_MLP):
    """Computes a logit for each candidate answer from the hidden state of [CLS].

    Args:
        in_channels: The width of the backbone's hidden states.
        num_answers: The number of candidate answers.

    Attributes:
        prior: The initial bias of every logit, which gives a probability near 1 / `num_answers`.
    """

    def __init__(self, in_channels: int, num_answers: int = STANDARD_COUNT) -> None:
        # Nearly every answer is wrong. A head that starts so sends the encoder no large gradients.
        prior = -math.log(num_answers)
        super().__init__(in_channels, 2 * in_channels, num_answers, prior)
        self.num_answers, self.prior = num_answers, prior


@MODELS.register_module()
class VLCNLVRHead(_MLP):
    """Classifies a statement about two images as false (class 0) or true (class 1).

    It is a two-layer MLP. Its input `(B, 2 * in_channels)` concatenates two hidden states of [CLS],
    one for each image.

    Args:
        in_channels: The width of the backbone's hidden states.
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__(2 * in_channels, 2 * in_channels, 2)
