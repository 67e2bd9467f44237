"""Image-text retrieval by the fine-tuned ITM head (section 5.2.1)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.errors import InputError
from vlc_mm.models.heads.contrastive import IMAGE, TEXT, VLCContrastiveHead
from vlc_mm.models.tasks.corruption import false_texts_in_batch
from vlc_mm.models.tasks.matching import VLCMatching


@MODELS.register_module()
class VLCRetrieval(VLCMatching):
    """Ranks an image's caption above false ones by ITM's "match" logit, and keeps training ITM.

    Args:
        negatives: False captions for each image: its sample's `false_texts`, or else the batch's.
        contrastive_head: The config of a `VLCContrastiveHead`, which `RetrievalLoop` needs for a
            shortlist. The paper has none.
    """

    def __init__(
        self,
        backbone: dict,
        negatives: int = 15,
        contrastive_head: dict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        if negatives < 1:
            raise InputError(f'model.negatives is {negatives}. Give 1 or more.')
        self.negatives = negatives
        self.contrastive_head: Any = None
        if contrastive_head is not None:
            self.contrastive_head = self.build_head(contrastive_head, type=VLCContrastiveHead)

    def score(self, logits: Tensor) -> Tensor:
        return logits[:, 1]

    def _candidates(self, samples: Sequence[DataSample]) -> list[list[str]]:
        """Each image's caption, and then its false ones."""
        candidates = []
        for index, sample in enumerate(samples):
            false = sample.get('false_texts')
            if false is None:
                false = false_texts_in_batch(sample, [*samples[index:], *samples[:index]])
            elif 0 < len(false) < self.negatives:
                raise InputError(
                    f'model.negatives is {self.negatives}, and a sample has {len(false)} false '
                    'captions. Raise train_dataloader.dataset.false_texts to match.'
                )
            candidates.append([sample.text, *false[: self.negatives]])
        if len(samples) == len(candidates[0]) == 1:
            raise InputError(
                'An image has no false caption to rank against. Pack `false_texts` from '
                'ImageCaptionDataset, or raise the batch size.'
            )
        return candidates

    def loss(self, images: Tensor, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        candidates = self._candidates(data_samples)
        counts = torch.tensor([len(texts) for texts in candidates])
        tokens = self.tokenize([text for texts in candidates for text in texts])
        patch_mask = self.patch_mask(images, data_samples)
        owners = self.on_device(torch.repeat_interleave(counts))
        logits = self.match_logits(
            images, tokens.ids, tokens.mask, patch_mask=patch_mask, image_index=owners
        )

        # One row an image, with the true caption first.
        column, firsts = torch.arange(int(counts.max())), counts.cumsum(0) - counts
        present = self.on_device(column < counts[:, None])
        logits = logits[self.on_device(firsts[:, None] + column % counts[:, None])]
        scores = logits[..., 1].masked_fill(~present, -torch.inf)
        likelihood, false = logits.log_softmax(dim=-1), present[:, 1:]
        mismatched = (likelihood[:, 1:, 0] * false).sum(dim=1) / false.sum(dim=1).clamp(min=1)
        swapped = self.itm_head.swap_ratio
        itm = -(swapped * mismatched + (1 - swapped) * likelihood[:, 0, 1]).mean()
        losses = {
            'loss_rank': -F.log_softmax(scores, dim=1)[:, 0].mean(),
            'loss_itm': self.itm_head.loss_weight * itm,
            'acc_rank': (scores[:, 1:] < scores[:, :1]).all(dim=1).float().mean(),
        }
        if (head := self.contrastive_head) is not None:
            texts = self._project_texts(tokens.ids[firsts], tokens.mask[firsts])
            pairs = [(sample.get('img_path', sample.text), sample.text) for sample in data_samples]
            loss = head.loss(self._project_images(images, patch_mask), texts, pairs)
            losses['loss_contrastive'] = head.loss_weight * loss
        return losses

    def _project_images(self, images: Tensor, patch_mask: Tensor | None) -> Tensor:
        patches = self.backbone(images, patch_mask=patch_mask).patches
        real = None if patch_mask is None else patch_mask.flatten(1)
        return self.contrastive_head.project(IMAGE, patches, real)

    def _project_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        ids, real = self.text_inputs(ids, mask)
        return self.contrastive_head.project(TEXT, self.backbone.encode_text(ids, real), real)

    def embed_images(self, images: Tensor, patch_mask: Tensor | None = None) -> Tensor:
        """Unit vectors `(B, width)` from the contrastive head."""
        return self.contrastive_head.embed(IMAGE, self._project_images(images, patch_mask))

    def embed_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Unit vectors `(B, width)` from host tokens."""
        return self.contrastive_head.embed(TEXT, self._project_texts(ids, mask))
