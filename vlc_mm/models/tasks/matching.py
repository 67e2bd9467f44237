"""Scoring pairs with the ITM head, as it was trained (section 5.1)."""

from collections.abc import Sequence
from typing import Any

from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.models.backbones.staged import Images, ImageTokens, TextTokens
from vlc_mm.models.heads.itm import VLCITMHead
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.spec import TaskSpec


@MODELS.register_module()
class VLCMatching(VLCTask):
    """Scores how well a text matches an image, with the image-text matching (ITM) head.

    It loads a pretraining checkpoint or a retrieval checkpoint.

    Args:
        backbone: The config of the backbone. See `VLCTask`.
        itm_head: The config of a `VLCITMHead`.
        **kwargs: The other arguments of `VLCTask`.

    Attributes:
        contrastive_head: Always None. Only a `VLCRetrieval` can have a contrastive head.
        add_similarity: Always False. See `VLCRetrieval`.
    """

    spec = TaskSpec('search', onnx_task='matching')
    takes_padding = True
    takes_image_tokens = True

    def __init__(self, backbone: dict, itm_head: dict | None = None, **kwargs: Any) -> None:
        super().__init__(backbone, **kwargs)
        self.itm_head = self.build_head(itm_head, type=VLCITMHead)
        self.contrastive_head: Any = None
        self.add_similarity = False

    def match_logits(self, images: Images, ids: Tensor, mask: Tensor, **options: Any) -> Tensor:
        """Compute the ITM logits `(B, 2)`. The arguments are the same as for `cls_states`."""
        return self.in_full_precision(self.itm_head, self.cls_states(images, ids, mask, **options))

    def score(self, logits: Tensor) -> Tensor:
        """Turn ITM's logits `(B, 2)` into the log-odds of a match `(B,)`."""
        return logits[:, 1] - logits[:, 0]

    def score_pairs(
        self, image: ImageTokens, text: TextTokens, cosines: Tensor | None = None
    ) -> Tensor:
        """Score image i against text i. Prediction, retrieval, search and export all use this.

        Args:
            image: The image stem's output.
            text: The text stem's output.
            cosines: `(B,)`, the pairs' contrastive similarities if they are known already.

        Returns:
            Scores `(B,)` in full precision. Half precision would cause many ties in a large
            gallery.
        """
        return self.score(self.in_full_precision(self.itm_head, self.fuse_cls_states(image, text)))

    def forward_onnx(self, image: ImageTokens, text: TextTokens) -> dict[str, Tensor]:
        """Compute each pair's `score` `(B,)`."""
        return dict(score=self.score_pairs(image, text))

    def predict(self, images: Images, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Set each sample's `pred_score` `(1,)` to the score of its image and text."""
        scores = self.score_pairs(*self.run_stems(images, data_samples)).cpu()
        for sample, score in zip(data_samples, scores, strict=True):
            sample.pred_score = score[None]
        return list(data_samples)
