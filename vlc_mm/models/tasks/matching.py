"""Scoring pairs with the ITM head, as it was trained (section 5.1)."""

from collections.abc import Sequence
from typing import Any

from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.models.heads.itm import VLCITMHead
from vlc_mm.models.tasks.base import VLCTask


@MODELS.register_module()
class VLCMatching(VLCTask):
    """Says how well a text fits an image. It takes a pretraining or a retrieval checkpoint.

    Args:
        itm_head: The config of a `VLCITMHead`.
    """

    takes_padding = True

    def __init__(self, backbone: dict, itm_head: dict | None = None, **kwargs: Any) -> None:
        super().__init__(backbone, **kwargs)
        self.itm_head = self.build_head(itm_head, type=VLCITMHead)

    def match_logits(self, images: Tensor, ids: Tensor, mask: Tensor, **options: Any) -> Tensor:
        """`(B, 2)` in full precision: half precision would tie many of a gallery's scores."""
        return self.in_full_precision(self.itm_head, self.cls_states(images, ids, mask, **options))

    def score(self, logits: Tensor) -> Tensor:
        """The log-odds of a match."""
        return logits[:, 1] - logits[:, 0]

    def predict(self, images: Tensor, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Sets `pred_score` `(1,)`."""
        tokens = self.tokenize(self.texts_of(data_samples))
        patch_mask = self.patch_mask(images, data_samples)
        logits = self.match_logits(images, tokens.ids, tokens.mask, patch_mask=patch_mask)
        for sample, score in zip(data_samples, self.score(logits).cpu(), strict=True):
            sample.pred_score = score[None]
        return list(data_samples)
