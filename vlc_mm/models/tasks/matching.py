"""Scoring pairs with the ITM head, as it was trained (section 5.1)."""

from collections.abc import Sequence
from typing import Any

from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.models.backbones.staged import Images, ImageTokens, TextTokens
from vlc_mm.models.heads.itm import VLCITMHead
from vlc_mm.models.tasks.base import VLCTask


@MODELS.register_module()
class VLCMatching(VLCTask):
    """Says how well a text fits an image. It takes a pretraining or a retrieval checkpoint.

    Args:
        itm_head: The config of a `VLCITMHead`.
    """

    takes_padding = True
    takes_image_tokens = True

    def __init__(self, backbone: dict, itm_head: dict | None = None, **kwargs: Any) -> None:
        super().__init__(backbone, **kwargs)
        self.itm_head = self.build_head(itm_head, type=VLCITMHead)

    def match_logits(self, images: Images, ids: Tensor, mask: Tensor, **options: Any) -> Tensor:
        """`fused_logits` from host tokens, with the `options` of `cls_states`."""
        return self.in_full_precision(self.itm_head, self.cls_states(images, ids, mask, **options))

    def fused_logits(self, image: ImageTokens, text: TextTokens) -> Tensor:
        """`(B, 2)` in full precision: half precision would tie many of a gallery's scores."""
        return self.in_full_precision(self.itm_head, self.fused_cls_states(image, text))

    def score(self, logits: Tensor) -> Tensor:
        """The log-odds of a match."""
        return logits[:, 1] - logits[:, 0]

    def predict(self, images: Images, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Sets `pred_score` `(1,)`."""
        image = self.image_tokens(images, patch_mask=self.patch_mask(images, data_samples))
        return self._predict_pairs(image, data_samples)

    def _predict_pairs(
        self, image: ImageTokens, data_samples: Sequence[DataSample]
    ) -> list[DataSample]:
        tokens = self.tokenize(self.texts_of(data_samples))
        logits = self.match_logits(image, tokens.ids, tokens.mask)
        for sample, score in zip(data_samples, self.score(logits).cpu(), strict=True):
            sample.pred_score = score[None]
        return list(data_samples)
