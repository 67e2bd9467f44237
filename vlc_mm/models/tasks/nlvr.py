"""NLVR2: is a sentence true of two images? This is the "pair" method of the paper's appendix B."""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.errors import InputError
from vlc_mm.models.heads.classifier import VLCNLVRHead
from vlc_mm.models.heads.itm import build_pooler
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.spec import TaskSpec


def _nlvr_outputs(sample: DataSample) -> dict[str, Any]:
    return dict(answer=bool(sample.pred_label), score=float(sample.pred_score[1]))


@MODELS.register_module()
class VLCNLVR(VLCTask):
    """Decides whether a sentence is true of a pair of images, as in NLVR2.

    It encodes the sentence with each image, and classifies the two [CLS] hidden states together.

    Args:
        backbone: The config of the backbone. See `VLCTask`.
        nlvr2_head: The config of a `VLCNLVRHead`.
        pooler: Put BERT's dense layer and tanh before the head, as the authors' release does.
        second_type: Give the right image its own modality embedding, as the authors' release does.
            It is learned as an offset from the left image's embedding, and starts at zero.
        **kwargs: The other arguments of `VLCTask`.
    """

    spec = TaskSpec('compare', num_images=2, outputs=_nlvr_outputs)
    takes_padding = True

    def __init__(
        self,
        backbone: dict,
        nlvr2_head: dict | None = None,
        pooler: bool = False,
        second_type: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        width = self.backbone.width
        self.pooler = build_pooler(width, pooler)
        self.second_type_shift = nn.Parameter(torch.zeros(width)) if second_type else None
        self.nlvr2_head = self.build_head(nlvr2_head, type=VLCNLVRHead)

    def get_layer_depth(self, param_name: str) -> tuple[int, int]:
        """Return a parameter's layer and the number of layers, for learning rate decay.

        The offset that `second_type` adds, `second_type_shift`, belongs to the embedding layer.
        """
        is_embedding = param_name == 'second_type_shift'
        return super().get_layer_depth('backbone.patch_embed.' if is_embedding else param_name)

    def logits(self, images: Tensor, samples: Sequence[DataSample]) -> Tensor:
        """Compute logits `(B, 2)` from image pairs `(B, 2, 3, H, W)`. Class 1 means true."""
        if images.ndim != 5 or images.shape[1] != 2:
            raise InputError(
                f'VLCNLVR takes two images a sample, and got {list(images.shape)}. Use '
                'NLVRDataset, with ApplyToList in its pipeline.'
            )
        tokens = self.tokenize(self.texts_of(samples))
        return self.pair_logits(images, tokens.ids, tokens.mask, self.patch_mask(images, samples))

    def pair_logits(
        self, images: Tensor, ids: Tensor, mask: Tensor, patch_mask: Tensor | None = None
    ) -> Tensor:
        """Compute the same logits `(B, 2)` as `logits`, from token ids instead of data samples.

        Args:
            images: Normalized RGB `(B, 2, 3, H, W)`, with the left image first.
            ids: Token ids `(B, T)` on the CPU.
            mask: Booleans `(B, T)` on the CPU, false on padding.
            patch_mask: `(2 * B, rows, columns)`, false on padding.
        """
        shifts = None
        if (shift := self.second_type_shift) is not None:
            shifts = torch.stack([torch.zeros_like(shift), shift]).repeat(len(images), 1)
        image = self.run_image_stem(images.flatten(0, 1), patch_mask=patch_mask, type_shift=shifts)
        text = self.run_text_stem(ids.repeat_interleave(2, dim=0), mask.repeat_interleave(2, dim=0))
        states = self.fuse_cls_states(image, text)
        return self.nlvr2_head(self.pooler(states).reshape(len(images), -1)).float()

    def loss(self, images: Tensor, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        """Compute `loss_nlvr`, the cross-entropy against each `gt_label`, and `acc_nlvr`."""
        logits = self.logits(images, data_samples)
        labels = self.on_device(torch.cat([sample.gt_label for sample in data_samples]))
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return {'loss_nlvr': F.cross_entropy(logits, labels), 'acc_nlvr': accuracy}

    def predict(self, images: Tensor, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Set `pred_label` `(1,)` and the probabilities `pred_score` `(2,)`. Label 1 means true."""
        scores = self.logits(images, data_samples).softmax(dim=1).cpu()
        for sample, score in zip(data_samples, scores, strict=True):
            sample.set_pred_score(score).set_pred_label(score.argmax()[None])
        return list(data_samples)
