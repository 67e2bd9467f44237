"""Word-patch alignment, which the authors' release takes from ViLT and the paper omits."""

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.models.backbones.staged import Encoding
from vlc_mm.models.heads.output import HeadOutput
from vlc_mm.ops.transport import transport_distance


@MODELS.register_module()
class VLCWPAHead(nn.Module):
    """Draws a matched pair's words and patches together, and pushes a mismatched pair's apart."""

    def __init__(self, loss_weight: float = 0.1) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def score(self, encoding: Encoding, is_word: Tensor, matched: Tensor) -> HeadOutput:
        """`is_word` `(B, T)` is false on [CLS], [SEP] and padding."""
        distances = transport_distance(encoding.text, encoding.patches, is_word)
        return HeadOutput(distances.where(matched, -distances))
