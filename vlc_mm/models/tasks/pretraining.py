"""Pretraining (section 3.4 of the paper).

The objectives are masked language modelling (MLM), masked image modelling (MIM) and image-text
matching (ITM). Their heads compute the losses; this module masks the inputs and runs the backbone.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.checkpoints import Checkpoint
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.encoder import require_vlc_encoder
from vlc_mm.models.backbones.staged import GPU_MULTIPLE, ImageTokens, TextTokens
from vlc_mm.models.heads.contrastive import IMAGE, TEXT, VLCContrastiveHead
from vlc_mm.models.heads.output import HeadOutput
from vlc_mm.models.tasks import sampling
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.sampling import PretrainingNoise
from vlc_mm.ops.masking import choose_tokens, corrupt_tokens, find_true_columns, split_patches
from vlc_mm.text import Tokens

# Each head's output, by the name of its objective.
_Outputs = dict[str, HeadOutput]


class _Batch(NamedTuple):
    """The input of both passes: images `(B, 3, H, W)`, their samples, and the masks' noise."""

    images: Tensor
    samples: Sequence[DataSample]
    noise: PretrainingNoise


class _MaskedPass(NamedTuple):
    """What ITM can reuse from the first pass: both stems' outputs, and [CLS] `(B, D)`."""

    image: ImageTokens
    text: TextTokens
    cls_states: Tensor


@MODELS.register_module()
class VLCPretraining(VLCTask):
    """Pretrains a `VLCEncoder` on captioned images. The loss is the sum of the heads' losses.

    Each batch takes two forward passes through the backbone:

    1. The masked pass computes masked language modeling (MLM) and masked image modeling (MIM) on
       matching pairs.
    2. The second pass computes image-text matching (ITM) on unmasked captions. Some captions are
       replaced with negative captions, which belong to other images.

    If there is a MIM head, both passes mask patches. With late fusion, they mask the same patches,
    so that the image stem runs only once.

    Validation reports `mlm_loss`, `mim_loss`, `itm_loss`, `mlm_accuracy` and `itm_accuracy`. Its
    masks and negative captions depend only on a sample's index, so runs can be compared.

    Args:
        backbone: The config of a `VLCEncoder`.
        mlm_head: The config of a `VLCMLMHead`. None disables MLM and token masking.
        mim_head: The config of a `VLCMIMHead`. None disables MIM and patch masking.
        itm_head: The config of a `VLCITMHead`. None disables ITM and the second pass.
        shared_pass: Reuse the masked pass for ITM's matching pairs, so that the second pass
            contains only negative captions. The negative captions are then masked too, because
            otherwise only matching captions would contain [MASK].
        wpa_head: The config of a `VLCWPAHead`, which adds word-patch alignment to the ITM pass. It
            cannot be combined with `shared_pass` or `negatives`.
        negatives: In training, pair each image with its caption and with this many negative
            captions from the same micro-batch. With 0, as in the paper, each image gets one
            caption, which may be a negative. Validation always uses 0.
        stem_contrastive_head: The config of a `VLCContrastiveHead`, which adds a contrastive
            training loss between the image and text stems, as in ALBEF. It helps ITM to start
            learning much sooner. It requires late fusion and `negatives`. Its negatives come from
            the current micro-batch on every rank, so gradient accumulation does not add negatives.
        **kwargs: The arguments of `VLCTask`.
    """

    has_optional_heads = True

    def __init__(
        self,
        backbone: dict,
        mlm_head: dict | None = None,
        mim_head: dict | None = None,
        itm_head: dict | None = None,
        shared_pass: bool = False,
        wpa_head: dict | None = None,
        negatives: int = 0,
        stem_contrastive_head: dict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        if not (mlm_head or mim_head or itm_head):
            raise InputError('The model has no objective. Set mlm_head, mim_head or itm_head.')
        encoder = require_vlc_encoder(self.backbone, 'Pretraining')

        def build(head: dict | None, **defaults: Any) -> Any:
            return self.build_head(head, **defaults) if head else None

        self.mlm_head = build(mlm_head, vocab_size=encoder.vocab_size)
        patches = dict(grid=encoder.grid, patch_size=encoder.patch_size)
        self.mim_head = build(mim_head, **patches, with_cp=encoder.transformer.with_cp)
        self.itm_head = build(itm_head)
        self.shared_pass = shared_pass and bool(mlm_head or mim_head)
        if wpa_head and (self.shared_pass or not itm_head):
            raise InputError('wpa_head needs a separate ITM pass. Set itm_head, not shared_pass.')
        self.wpa_head: Any = MODELS.build(wpa_head) if wpa_head else None
        if type(negatives) is not int or negatives < 0:
            raise InputError(f'model.negatives is {negatives!r}. Give a whole number, 0 or more.')
        if negatives and (wpa_head or not itm_head):
            raise InputError('model.negatives applies only to ITM. Set itm_head, and no wpa_head.')
        if stem_contrastive_head and not (negatives and encoder.has_deep_stems):
            raise InputError(
                'stem_contrastive_head needs late fusion and in-batch negatives. Set '
                'model.backbone.fusion_depth below the depth, and model.negatives to 1 or more.'
            )
        self.negatives = negatives
        self.stem_contrastive_head = build(stem_contrastive_head, type=VLCContrastiveHead)

    @classmethod
    def infer_arguments(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return a config for each head (MLM, MIM or ITM) that the checkpoint has weights for."""
        heads: dict[str, dict] = {
            f'{name}_head': dict(type=f'VLC{name.upper()}Head')
            for name in ('mlm', 'mim', 'itm')
            if checkpoint.has(f'{name}_head.')
        }
        if 'mim_head' in heads:
            width = checkpoint.shape('mim_head.embed.weight')[0]
            default_heads = 16 if width == 512 else math.gcd(width, checkpoint.arch()['heads'])
            heads['mim_head'].update(
                width=width,
                depth=checkpoint.count_blocks('mim_head.transformer.blocks.'),
                heads=checkpoint.metadata.get('decoder_heads') or default_heads,
            )
        return heads

    @classmethod
    def inference_task(cls, checkpoint: Checkpoint) -> str:
        """Return 'VLCMatching' if the checkpoint has an ITM head, and otherwise 'VLCTask'."""
        return 'VLCMatching' if checkpoint.has('itm_head.') else 'VLCTask'

    def loss(self, images: Tensor, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        """Compute each objective's weighted `loss_NAME`, and `acc_NAME` for MLM and ITM."""
        logs = {}
        for name, output in self._run_passes(images, data_samples, fixed=False).items():
            num_targets = self.targets_per_batch if name == 'mlm' else None
            count = num_targets or max(1, len(output.losses))  # MLM may have chosen no token.
            weight = getattr(self, f'{name}_head').loss_weight
            logs[f'loss_{name}'] = weight * output.losses.sum() / count
            if output.correct is not None:
                logs[f'acc_{name}'] = output.correct.sum() / count
        return logs

    def predict(self, images: Tensor, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Score each pair for validation, with masks that depend only on its `sample_idx`.

        Sets each sample's `objectives` to a dict with one entry per objective. An entry has
        `losses`, which lists the loss of each prediction. For 'mlm' and 'itm', it also has
        `correct`, which lists whether each prediction was right.
        """
        outputs = self._run_passes(images, data_samples, fixed=True)
        num_masked = self._count_masked_tokens(data_samples, fixed=True)
        for sample in data_samples:
            sample.objectives = {name: {} for name in outputs}
        for name, output in outputs.items():
            for field, values in vars(output).items():
                if values is not None:
                    parts = values.cpu().split(num_masked if name == 'mlm' else 1)
                    for sample, part in zip(data_samples, parts, strict=True):
                        sample.objectives[name][field] = part.tolist()
        return list(data_samples)

    def count_targets(self, samples: Sequence[DataSample]) -> int:
        """Count the tokens that MLM will predict."""
        return sum(self._count_masked_tokens(samples, fixed=False))

    def _count_masked_tokens(self, samples: Sequence[DataSample], fixed: bool) -> list[int]:
        length = self.backbone.max_text_length
        tokens = self.tokenizer([sample.text for sample in samples], length)
        _, chosen = self._mask_text(tokens, PretrainingNoise.draw(samples, length, 0, fixed))
        return chosen.sum(dim=1).tolist()

    def _run_passes(self, images: Tensor, samples: Sequence[DataSample], fixed: bool) -> _Outputs:
        """Run both passes, and return each head's output by name. `fixed` is for validation."""
        num_patches = math.prod(self.grid_of(images))
        noise = PretrainingNoise.draw(samples, self.backbone.max_text_length, num_patches, fixed)
        batch = _Batch(images, samples, noise)
        outputs, first = self._run_masked_pass(batch)
        if self.negatives and not fixed:
            outputs |= self._run_itm_with_negatives(batch, first)
        elif self.itm_head:
            outputs |= self._run_itm(batch, first)
        return outputs

    def _mask_text(self, tokens: Tokens, noise: PretrainingNoise) -> tuple[Tensor, Tensor]:
        """Return the masked token ids `(B, T)`, and booleans that mark the tokens to predict."""
        if (head := self.mlm_head) is None:
            return tokens.ids, torch.zeros_like(tokens.mask)
        chosen = choose_tokens(noise.choice, tokens.word_ids, head.mask_ratio, head.whole_word)
        mask_id, size = self.tokenizer.mask_id, len(self.tokenizer.vocabulary)
        ids = corrupt_tokens(tokens.ids, chosen, noise.replacement, mask_id, size, head.mask_share)
        return ids, chosen

    def _mask_patches(self, noise: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the indices of the visible patches and of the hidden ones. Both need MIM."""
        if self.mim_head is None:
            return None, None
        return split_patches(self.on_device(noise), self.mim_head.mask_ratio)

    def _run_masked_pass(self, batch: _Batch) -> tuple[_Outputs, _MaskedPass | None]:
        """Run MLM and MIM (equations 3 and 4), if the model has either head."""
        if not (self.mlm_head or self.mim_head):
            return {}, None
        tokens = self.tokenize([sample.text for sample in batch.samples])
        ids, chosen = self._mask_text(tokens, batch.noise)
        visible, hidden = self._mask_patches(batch.noise.patches)
        image = self.run_image_stem(batch.images, visible=visible)
        text = self.run_text_stem(ids, tokens.mask)

        # Of the text, the last block computes only [CLS] and the tokens to predict.
        rows = find_true_columns(chosen.index_fill(1, torch.tensor(0), True))
        encoding = self.backbone.fuse(image, text, self.on_device(rows), bool(self.mim_head))
        outputs = {}
        if self.mlm_head:
            index = self.on_device(chosen.gather(1, rows).flatten().nonzero()[:, 0])
            states = encoding.text.flatten(0, 1).index_select(0, index)
            outputs['mlm'] = self.mlm_head.score(states, self.on_device(tokens.ids[chosen]))
        if self.mim_head:
            outputs['mim'] = self.mim_head.score(encoding, batch.images, visible, hidden)
        return outputs, _MaskedPass(image, text, encoding.text[:, 0])

    def _run_itm_image_stem(
        self, batch: _Batch, first: _MaskedPass | None, rows: Tensor | None = None
    ) -> ImageTokens:
        """Return the image stem's output for the ITM pass, of all images or of those at `rows`."""
        if first and self.backbone.has_deep_stems:
            return first.image if rows is None else first.image.select(self.on_device(rows))
        images, patch_noise = batch.images, batch.noise.matching_patches
        if rows is not None:
            images, patch_noise = images[self.on_device(rows)], patch_noise[rows]
        return self.run_image_stem(images, visible=self._mask_patches(patch_noise)[0])

    def _run_itm(self, batch: _Batch, first: _MaskedPass | None) -> _Outputs:
        """Run the paper's ITM (equation 5), in which some captions are swapped, and any WPA."""
        texts, matched = sampling.swap_texts(batch.samples, batch.noise, self.itm_head.swap_ratio)
        tokens, labels = self.tokenize(texts), self.on_device(matched)
        if first and self.shared_pass:
            states = first.cls_states
            if len(swapped := (~matched).nonzero()[:, 0]):
                ids, _ = self._mask_text(tokens, batch.noise)
                rows = swapped
                if states.is_cuda:  # Repeat a few, or every count would be a new shape.
                    padding = -len(rows) % GPU_MULTIPLE
                    rows = torch.cat([rows, rows[-1:].expand(padding)])[: len(states)]
                image = self._run_itm_image_stem(batch, first, rows)
                negative_states = self.cls_states(image, ids[rows], tokens.mask[rows])
                negative_states = negative_states[: len(swapped)]
                states = states.index_copy(0, self.on_device(swapped), negative_states)
            return {'itm': self.itm_head.score(states, labels)}

        image = self._run_itm_image_stem(batch, first)
        text = self.run_text_stem(tokens.ids, tokens.mask)
        if not self.wpa_head:
            return {'itm': self.itm_head.score(self.fuse_cls_states(image, text), labels)}
        encoding = self.backbone.fuse(image, text)
        return {
            'itm': self.itm_head.score(encoding.text[:, 0], labels),
            'wpa': self.wpa_head.score(encoding, self.on_device(tokens.word_ids >= 0), labels),
        }

    def _run_itm_with_negatives(self, batch: _Batch, first: _MaskedPass | None) -> _Outputs:
        """Run ITM on each image with its caption and its in-batch negatives. Stems run once."""
        if first and self.shared_pass:
            image, text, positives = first
        else:
            tokens = self.tokenize([sample.text for sample in batch.samples])
            image = self._run_itm_image_stem(batch, first)
            text = self.run_text_stem(tokens.ids, tokens.mask)
            positives = self.fuse_cls_states(image, text)
        pairs = sampling.pair_with_negatives(batch.samples, self.negatives)
        image_rows, text_rows = self.on_device(pairs)
        negatives = positives[:0]
        if len(image_rows):
            negatives = self.fuse_cls_states(image.select(image_rows), text.select(text_rows))
        outputs = {'itm': self.itm_head.score_against(positives, negatives, image_rows)}
        if head := self.stem_contrastive_head:
            image_features = head.project(IMAGE, image.states, image.mask)
            text_features = head.project(TEXT, text.states, text.mask)
            loss = head.loss(image_features, text_features, sampling.identify_pairs(batch.samples))
            outputs['stem_contrastive'] = HeadOutput(loss[None])
        return outputs
