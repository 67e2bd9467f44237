"""Image-text retrieval by the fine-tuned ITM head (section 5.2.1)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.errors import InputError
from vlc_mm.models.backbones.staged import Images, ImageTokens, TextTokens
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
        hardest: Take the false captions of the batch that the contrastive head finds nearest.
        add_similarity: Add the contrastive head's logit to a pair's score.
    """

    def __init__(
        self,
        backbone: dict,
        negatives: int = 15,
        contrastive_head: dict | None = None,
        hardest: bool = False,
        add_similarity: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        if negatives < 1:
            raise InputError(f'model.negatives is {negatives}. Give 1 or more.')
        if (hardest or add_similarity) and contrastive_head is None:
            raise InputError('model.hardest and add_similarity need a contrastive_head. Set one.')
        self.negatives, self.hardest, self.add_similarity = negatives, hardest, add_similarity
        if contrastive_head is not None:
            self.contrastive_head = self.build_head(contrastive_head, type=VLCContrastiveHead)

    def score(self, logits: Tensor) -> Tensor:
        return logits[:, 1]

    def score_pairs(
        self, image: ImageTokens, text: TextTokens, cosines: Tensor | None = None
    ) -> Tensor:
        """As in `VLCMatching`, plus the contrastive head's logit with `add_similarity`."""
        scores = super().score_pairs(image, text)
        if not self.add_similarity:
            return scores
        if cosines is None:
            cosines = (self.embed_images(image) * self.embed_text_tokens(text)).sum(dim=1)
        return scores + self.contrastive_head.scale * self.on_device(cosines)

    def _candidates(self, samples: Sequence[DataSample], nearest: list | None) -> list[list[str]]:
        """Each image's caption, and then its false ones. `nearest` orders the batch for each."""
        candidates = []
        for index, sample in enumerate(samples):
            false = sample.get('false_texts')
            if nearest:
                hard = false_texts_in_batch(sample, [samples[row] for row in nearest[index]])
                false = [*hard, *(false or ())]
            elif false is None:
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

    def loss(self, images: Images, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        image = self.image_tokens(images, patch_mask=self.patch_mask(images, data_samples))
        losses, nearest = {}, None
        if (head := self.contrastive_head) is not None:
            tokens = self.tokenizer(self.texts_of(data_samples), self.backbone.max_text_length)
            seen = self._project_images(image)
            read = self._project_texts(self.text_tokens(tokens.ids, tokens.mask))
            pairs = [(sample.get('img_path', sample.text), sample.text) for sample in data_samples]
            if self.hardest:
                similar = head.embed(IMAGE, seen) @ head.embed(TEXT, read).T
                nearest = similar.argsort(dim=1, descending=True).tolist()
            losses['loss_contrastive'] = head.loss_weight * head.loss(seen, read, pairs)
        return self._rank(image, self._candidates(data_samples, nearest)) | losses

    def _rank(self, image: ImageTokens, candidates: list[list[str]]) -> dict[str, Tensor]:
        counts = torch.tensor([len(texts) for texts in candidates])
        tokens = self.tokenize([text for texts in candidates for text in texts])
        owners = self.on_device(torch.repeat_interleave(counts))
        logits = self.match_logits(image, tokens.ids, tokens.mask, image_index=owners)

        # One row an image, with the true caption first.
        column, firsts = torch.arange(int(counts.max())), counts.cumsum(0) - counts
        present = self.on_device(column < counts[:, None])
        logits = logits[self.on_device(firsts[:, None] + column % counts[:, None])]
        scores = logits[..., 1].masked_fill(~present, -torch.inf)
        likelihood, false = logits.log_softmax(dim=-1), present[:, 1:]
        mismatched = (likelihood[:, 1:, 0] * false).sum(dim=1) / false.sum(dim=1).clamp(min=1)
        swapped = self.itm_head.swap_ratio
        itm = -(swapped * mismatched + (1 - swapped) * likelihood[:, 0, 1]).mean()
        return {
            'loss_rank': -F.log_softmax(scores, dim=1)[:, 0].mean(),
            'loss_itm': self.itm_head.loss_weight * itm,
            'acc_rank': (scores[:, 1:] < scores[:, :1]).all(dim=1).float().mean(),
        }

    def _project_images(self, image: ImageTokens) -> Tensor:
        patches = self.backbone.fuse(image).patches
        real = None if image.mask is None else image.mask[:, -patches.shape[1] :]
        return self.contrastive_head.project(IMAGE, patches, real)

    def _project_texts(self, text: TextTokens) -> Tensor:
        return self.contrastive_head.project(TEXT, self.backbone.fuse(None, text).text, text.mask)

    def embed_images(self, images: Images, patch_mask: Tensor | None = None) -> Tensor:
        """Unit vectors `(B, width)` from the contrastive head."""
        image = self.image_tokens(images, patch_mask=patch_mask)
        return self.contrastive_head.embed(IMAGE, self._project_images(image))

    def embed_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Unit vectors `(B, width)` from host tokens."""
        return self.embed_text_tokens(self.text_tokens(ids, mask))

    def embed_text_tokens(self, text: TextTokens) -> Tensor:
        """`embed_texts` from the text stem's output."""
        return self.contrastive_head.embed(TEXT, self._project_texts(text))
