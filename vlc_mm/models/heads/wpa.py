"""Word-patch alignment (WPA): a loss of ViLT's that the authors' code has and the paper omits."""

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.models.backbones.staged import Encoding
from vlc_mm.models.heads.output import HeadOutput
from vlc_mm.ops.transport import compute_transport_distance


@MODELS.register_module()
class VLCWPAHead(nn.Module):
    """ViLT's word-patch alignment (WPA) loss, which the authors' code has and the paper omits.

    The loss is the optimal transport distance between the words and the patches of a pair. It is
    negated for a mismatched pair. The head has no parameters.

    Args:
        loss_weight: The weight of this head's loss.
    """

    def __init__(self, loss_weight: float = 0.1) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def score(self, encoding: Encoding, is_word: Tensor, matched: Tensor) -> HeadOutput:
        """Compute each pair's loss.

        Args:
            encoding: The backbone's output for B pairs, with all tokens and patches.
            is_word: Booleans `(B, T)`, false on [CLS], [SEP] and padding.
            matched: Booleans `(B,)`, true where the text belongs to the image.
        """
        distances = compute_transport_distance(encoding.text, encoding.patches, is_word)
        return HeadOutput(distances.where(matched, -distances))
