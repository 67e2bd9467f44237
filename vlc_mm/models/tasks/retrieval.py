"""Fine-tuning the ITM head for image-text retrieval (section 5.2.1 of the paper).

`RetrievalLoop` evaluates the model on a whole gallery.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.errors import InputError, require_at_least
from vlc_mm.models.backbones.staged import Images, ImageTokens, TextTokens
from vlc_mm.models.heads.contrastive import IMAGE, TEXT, VLCContrastiveHead
from vlc_mm.models.tasks.matching import VLCMatching
from vlc_mm.models.tasks.sampling import find_negatives, identify_pairs


@MODELS.register_module()
class VLCRetrieval(VLCMatching):
    """Fine-tunes the image-text matching (ITM) head for retrieval.

    The model learns to rank an image's caption above negative captions by the head's "match" logit.
    The ITM loss is computed on the same pairs. `contrastive_head`, `hardest` and `add_similarity`
    are our additions to the paper.

    Args:
        backbone: The config of the backbone. See `VLCTask`.
        negatives: The number of negative captions for each image. They come from the sample's
            `false_texts` field if it has one, and otherwise from other captions in the batch.
        contrastive_head: The config of a `VLCContrastiveHead`, which embeds images and texts
            separately. `RetrievalLoop` needs this head for its `shortlist`. The head's negatives
            come from the current micro-batch on every rank, so gradient accumulation does not add
            negatives.
        hardest: Use hard negatives instead of random ones. These are the captions in this rank's
            micro-batch whose contrastive embeddings are most similar to the image's. Requires
            `contrastive_head`.
        add_similarity: Add the contrastive logit to each pair's score. This helps in short runs,
            because the contrastive head learns faster than the ITM head. Requires
            `contrastive_head`.
        **kwargs: The other arguments of `VLCMatching`.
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
        require_at_least('model.negatives', negatives, 1)
        if (hardest or add_similarity) and contrastive_head is None:
            raise InputError('model.hardest and add_similarity need a contrastive_head. Set one.')
        self.negatives = negatives
        self.hardest = hardest
        self.add_similarity = add_similarity
        if contrastive_head is not None:
            self.contrastive_head = self.build_head(contrastive_head, type=VLCContrastiveHead)

    def score(self, logits: Tensor) -> Tensor:
        """Return the "match" column `(B,)` of the ITM logits `(B, 2)`. `loss` ranks by it too."""
        return logits[:, 1]

    def score_pairs(
        self, image: ImageTokens, text: TextTokens, cosines: Tensor | None = None
    ) -> Tensor:
        """Score image i against text i. If `add_similarity` is set, add the contrastive logit."""
        scores = super().score_pairs(image, text)
        if not self.add_similarity:
            return scores
        if cosines is None:
            cosines = (self.embed_images(image) * self.embed_text_tokens(text)).sum(dim=1)
        return scores + self.contrastive_head.scale * self.on_device(cosines)

    def loss(self, images: Images, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        """Compute `loss_rank`, `loss_itm` and `acc_rank`.

        If the model has a contrastive head, also compute `loss_contrastive`.
        """
        image = self.run_image_stem(images, patch_mask=self.patch_mask(images, data_samples))
        losses, nearest = {}, []
        if head := self.contrastive_head:
            tokens = self.tokenizer(self.texts_of(data_samples), self.backbone.max_text_length)
            image_features = self._project_images(image)
            text_features = self._project_texts(self.run_text_stem(tokens.ids, tokens.mask))
            if self.hardest:
                cosines = head.embed(IMAGE, image_features) @ head.embed(TEXT, text_features).T
                nearest = cosines.argsort(dim=1, descending=True).tolist()
            loss = head.loss(image_features, text_features, identify_pairs(data_samples))
            losses['loss_contrastive'] = head.loss_weight * loss
        return self._rank_candidates(image, self._list_candidates(data_samples, nearest)) | losses

    def _list_candidates(self, batch: Sequence[DataSample], nearest: list) -> list[list[str]]:
        """List, for each image, its caption and then up to `negatives` negative ones.

        For hard negatives, `nearest[i]` lists the batch's indices by similarity to image i.
        Otherwise `nearest` is empty.
        """
        candidates = []
        for index, sample in enumerate(batch):
            negatives = sample.get('false_texts')
            if nearest:
                hard = find_negatives(sample, [batch[row] for row in nearest[index]])
                negatives = [*hard, *(negatives or ())]
            elif negatives is None:
                negatives = find_negatives(sample, [*batch[index:], *batch[:index]])
            elif 0 < len(negatives) < self.negatives:
                raise InputError(
                    f'model.negatives is {self.negatives}, and a sample has {len(negatives)} '
                    'negative captions. Raise train_dataloader.dataset.false_texts to match.'
                )
            candidates.append([sample.text, *negatives[: self.negatives]])
        if len(batch) == len(candidates[0]) == 1:
            raise InputError(
                'An image has no negative caption to rank against. Pack `false_texts` from '
                'ImageCaptionDataset, or raise the batch size.'
            )
        return candidates

    def _rank_candidates(self, image: ImageTokens, texts: list[list[str]]) -> dict[str, Tensor]:
        """Compute the ranking and ITM losses of each image's `texts`, whose first is the match."""
        counts = torch.tensor([len(candidates) for candidates in texts])
        tokens = self.tokenize([text for candidates in texts for text in candidates])
        image_index = self.on_device(torch.repeat_interleave(counts))
        logits = self.match_logits(image, tokens.ids, tokens.mask, image_index=image_index)

        # Arrange the logits as (images, candidates, 2). Short rows are padded with repeats.
        columns, starts = torch.arange(int(counts.max())), counts.cumsum(0) - counts
        valid = self.on_device(columns < counts[:, None])
        logits = logits[self.on_device(starts[:, None] + columns % counts[:, None])]
        scores = logits[..., 1].masked_fill(~valid, -torch.inf)

        # As in pretraining, an image's negatives together have the weight `swap_ratio` in ITM.
        log_probs, is_negative = logits.log_softmax(dim=-1), valid[:, 1:]
        num_negatives = is_negative.sum(dim=1).clamp(min=1)
        mismatched = (log_probs[:, 1:, 0] * is_negative).sum(dim=1) / num_negatives
        ratio = self.itm_head.swap_ratio
        itm = -(ratio * mismatched + (1 - ratio) * log_probs[:, 0, 1]).mean()
        return {
            'loss_rank': -scores.log_softmax(dim=1)[:, 0].mean(),
            'loss_itm': self.itm_head.loss_weight * itm,
            'acc_rank': (scores[:, 1:] < scores[:, :1]).all(dim=1).float().mean(),
        }

    def _project_images(self, image: ImageTokens) -> Tensor:
        patches = self.backbone.fuse(image).patches
        mask = None if image.mask is None else image.mask[:, -patches.shape[1] :]
        return self.contrastive_head.project(IMAGE, patches, mask)

    def _project_texts(self, text: TextTokens) -> Tensor:
        return self.contrastive_head.project(TEXT, self.backbone.fuse(None, text).text, text.mask)

    def embed_images(self, images: Images, patch_mask: Tensor | None = None) -> Tensor:
        """Compute unit-length contrastive embeddings `(B, width)` of images, without any text.

        Args:
            images: Normalized RGB `(B, 3, H, W)`, or the image stem's output.
            patch_mask: `(B, rows, columns)`, false on padding.
        """
        image = self.run_image_stem(images, patch_mask=patch_mask)
        return self.contrastive_head.embed(IMAGE, self._project_images(image))

    def embed_texts(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Embed CPU token ids `(B, T)`, with their mask, as unit vectors `(B, width)`."""
        return self.embed_text_tokens(self.run_text_stem(ids, mask))

    def embed_text_tokens(self, text: TextTokens) -> Tensor:
        """Compute unit-length contrastive embeddings `(B, width)` from the text stem's output."""
        return self.contrastive_head.embed(TEXT, self._project_texts(text))
