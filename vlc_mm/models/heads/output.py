"""The result that each pretraining head's `score` method returns."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class HeadOutput:
    """The unreduced losses and accuracy of N predictions.

    A prediction is a masked token, an image-text pair, or all of an image's hidden patches.

    Attributes:
        losses: The loss `(N,)` of each prediction.
        correct: Booleans `(N,)`, or fractions where an entry averages several pairs. None for a
            head that does not classify.
    """

    losses: Tensor
    correct: Tensor | None = None

    @classmethod
    def from_logits(cls, logits: Tensor, labels: Tensor) -> 'HeadOutput':
        """Score logits `(N, classes)` against class indices `(N,)`, by cross-entropy."""
        losses = F.cross_entropy(logits, labels, reduction='none')
        return cls(losses, logits.argmax(dim=-1) == labels)
