"""What a pretraining head reports."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class HeadOutput:
    """One entry for each prediction: a masked token, a pair, or an image's hidden patches.

    Attributes:
        losses: `(N,)`.
        correct: `(N,)` booleans, or shares where an entry spans several pairs. None for a
            regression.
    """

    losses: Tensor
    correct: Tensor | None = None

    @classmethod
    def of_classes(cls, logits: Tensor, labels: Tensor) -> 'HeadOutput':
        losses = F.cross_entropy(logits, labels, reduction='none')
        return cls(losses, logits.argmax(dim=-1) == labels)
