"""The two-layer MLP of VQA and NLVR2 (appendix B)."""

import math

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.text.answer_lists import STANDARD_COUNT


class _MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, classes: int, bias: float = 0.0) -> None:
        super().__init__()
        first, last = nn.Linear(inputs, hidden), nn.Linear(hidden, classes)
        self.layers = nn.Sequential(first, nn.LayerNorm(hidden), nn.GELU(), last)
        for layer, value in ((first, 0.0), (last, bias)):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.constant_(layer.bias, value)

    def forward(self, states: Tensor) -> Tensor:
        return self.layers(states)


@MODELS.register_module()
class VLCVQAHead(_MLP):
    """One logit an answer, from a hidden layer of twice the encoder's width."""

    def __init__(self, in_channels: int, num_answers: int = STANDARD_COUNT) -> None:
        # Nearly every answer is wrong, and a head that starts out knowing so spares the encoder.
        prior = -math.log(num_answers)
        super().__init__(in_channels, 2 * in_channels, num_answers, prior)
        self.num_answers, self.prior = num_answers, prior


@MODELS.register_module()
class VLCNLVRHead(_MLP):
    """False (class 0) or true (class 1), from two [CLS] states side by side."""

    def __init__(self, in_channels: int) -> None:
        super().__init__(2 * in_channels, 2 * in_channels, 2)
