"""Pretraining with MLM, MIM and ITM (section 3.4)."""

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
from vlc_mm.models.backbones.staged import Encoding, ImageTokens, TextTokens
from vlc_mm.models.heads.contrastive import IMAGE, TEXT, VLCContrastiveHead
from vlc_mm.models.heads.output import HeadOutput
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.corruption import Noise, rows_of_false_texts, swap_texts
from vlc_mm.ops.masking import choose_tokens, corrupt_tokens, split_patches, true_positions
from vlc_mm.text import Tokens


class _MaskedPass(NamedTuple):
    """What ITM may reuse of the pass over masked pairs."""

    image: ImageTokens
    text: TextTokens
    cls_states: Tensor


@MODELS.register_module()
class VLCPretraining(VLCTask):
    """The encoder with up to three heads. A head set to None drops its objective and its masking.

    One pass over matched, masked pairs serves MLM and MIM. A second, over whole texts of which
    some are swapped, serves ITM. Both hide patches. Where the encoder fuses late they hide the
    same ones, so that the image stem runs once.

    Args:
        shared_pass: Let ITM read its matched pairs from the first pass, so that the second holds
            only the mismatched ones. Those are then masked too, or [MASK] would reveal the label.
        wpa_head: The config of a `VLCWPAHead`, which reads the ITM pass.
        negatives: In training, pair every image with its own caption and with this many others
            from its batch. The paper's 0 gives an image one caption, which may be swapped.
            Validation always follows the paper, so that its scores can be compared.
        stem_contrastive_head: The config of a `VLCContrastiveHead` on the output of the two stems,
            used in training only. Aligned stems let ITM start learning much sooner.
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
        self.mim_head = build(
            mim_head,
            grid=encoder.grid,
            patch_size=encoder.patch_size,
            with_cp=encoder.transformer.with_cp,
        )
        self.itm_head = build(itm_head)
        self.shared_pass = shared_pass and bool(mlm_head or mim_head)
        if wpa_head and (self.shared_pass or not itm_head):
            raise InputError('wpa_head needs a whole ITM pass. Set itm_head, and no shared_pass.')
        self.wpa_head: Any = MODELS.build(wpa_head) if wpa_head else None
        if type(negatives) is not int or negatives < 0:
            raise InputError(f'model.negatives is {negatives!r}. Give a whole number, 0 or more.')
        if negatives and (wpa_head or not itm_head):
            raise InputError('model.negatives serves ITM alone. Set itm_head, and no wpa_head.')
        if stem_contrastive_head and not (negatives and encoder.has_deep_stems):
            raise InputError(
                'stem_contrastive_head needs late fusion and in-batch negatives. Set '
                'model.backbone.fusion_depth below the depth, and model.negatives to 1 or more.'
            )
        self.negatives = negatives
        self.stem_contrastive_head = build(stem_contrastive_head, type=VLCContrastiveHead)

    @classmethod
    def infer_arguments(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return a config for each of the three heads that the checkpoint has."""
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
        """Predict with the ITM head if there is one, or else offer the bare encoder."""
        return 'VLCMatching' if checkpoint.has('itm_head.') else 'VLCTask'

    def loss(self, images: Tensor, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        outcomes, _ = self._score(images, data_samples, fixed=False)
        logs = {}
        for name, outcome in outcomes.items():
            # A batch may have no masked token.
            count = (name == 'mlm' and self.targets_per_batch) or max(1, len(outcome.losses))
            weight = getattr(self, f'{name}_head').loss_weight
            logs[f'loss_{name}'] = weight * outcome.losses.sum() / count
            if outcome.correct is not None:
                logs[f'acc_{name}'] = outcome.correct.sum() / count
        return logs

    def count_targets(self, samples: Sequence[DataSample]) -> int:
        length = self.backbone.max_text_length
        tokens = self.tokenizer([sample.text for sample in samples], length)
        return int(self._mask_text(tokens, Noise.draw(samples, length, 0, fixed=False))[1].sum())

    def predict(self, images: Tensor, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Score each pair under masks fixed by its index.

        Sets `objectives`: for each, the `losses` of the pair's predictions and, for 'mlm' and
        'itm', which were `correct`.
        """
        outcomes, masked_counts = self._score(images, data_samples, fixed=True)
        for sample in data_samples:
            sample.objectives = {name: {} for name in outcomes}
        for name, outcome in outcomes.items():
            for field, values in vars(outcome).items():
                if values is not None:
                    parts = values.cpu().split(masked_counts if name == 'mlm' else 1)
                    for sample, part in zip(data_samples, parts, strict=True):
                        sample.objectives[name][field] = part.tolist()
        return list(data_samples)

    def _score(
        self, images: Tensor, samples: Sequence[DataSample], fixed: bool
    ) -> tuple[dict[str, HeadOutput], list[int]]:
        """Each objective's outcome, and the number of masked tokens in each text."""
        rows, columns = self.backbone.grid_of(images.shape[-2:])
        noise = Noise.draw(samples, self.backbone.max_text_length, rows * columns, fixed)
        outcomes: dict[str, HeadOutput] = {}
        masked_counts, first = [], None
        if self.mlm_head or self.mim_head:
            tokens = self.tokenize([sample.text for sample in samples])
            visible, hidden = self._hide_patches(noise.patches)
            ids, chosen = self._mask_text(tokens, noise)
            image = self.image_tokens(images, visible=visible)
            text = self.text_tokens(ids, tokens.mask)
            encoding, outcomes = self._predict_tokens(image, text, tokens.ids, chosen)
            if self.mim_head:
                outcomes['mim'] = self.mim_head.score(encoding, images, visible, hidden)
            masked_counts = chosen.sum(dim=1).tolist()
            first = _MaskedPass(image, text, encoding.text[:, 0])

        if self.wpa_head:
            outcomes.update(self._match_and_align(images, samples, noise, first))
        elif self.negatives and not fixed:
            outcomes.update(self._match_in_batch(images, samples, noise, first))
        elif self.itm_head:
            outcomes['itm'] = self._match(images, samples, noise, first)
        return outcomes, masked_counts

    def _mask_text(self, tokens: Tokens, noise: Noise) -> tuple[Tensor, Tensor]:
        head, tokenizer = self.mlm_head, self.tokenizer
        if head is None:
            return tokens.ids, torch.zeros_like(tokens.mask)
        chosen = choose_tokens(noise.choice, tokens.word_ids, head.mask_ratio, head.whole_word)
        ids = corrupt_tokens(
            tokens.ids,
            chosen,
            noise.replacement,
            tokenizer.mask_id,
            len(tokenizer.vocabulary),
            head.mask_share,
        )
        return ids, chosen

    def _hide_patches(self, draws: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if self.mim_head is None:
            return None, None
        visible, hidden = split_patches(self.on_device(draws), self.mim_head.mask_ratio)
        return visible, hidden

    def _predict_tokens(
        self, image: ImageTokens, text: TextTokens, true_ids: Tensor, chosen: Tensor
    ) -> tuple[Encoding, dict[str, HeadOutput]]:
        """The pass over masked pairs, and MLM's outcome at the `chosen` tokens `(B, T)`."""
        read = chosen.clone()
        read[:, 0] = True
        rows = true_positions(read)
        encoding = self.backbone.fuse(image, text, self.on_device(rows), bool(self.mim_head))
        outcomes = {}
        if self.mlm_head:
            masked = self.on_device(chosen.gather(1, rows).flatten().nonzero()[:, 0])
            states = encoding.text.flatten(0, 1).index_select(0, masked)
            outcomes['mlm'] = self.mlm_head.score(states, self.on_device(true_ids[chosen]))
        return encoding, outcomes

    def _matching_image(
        self, images: Tensor, noise: Noise, first: _MaskedPass | None, rows: Tensor | None = None
    ) -> ImageTokens:
        """The image stem's output for the ITM pass, of all images or of those at `rows`."""
        if first is not None and self.backbone.has_deep_stems:
            return first.image if rows is None else first.image.select(self.on_device(rows))
        draws = noise.matching_patches
        if rows is not None:
            images, draws = images[self.on_device(rows)], draws[rows]
        return self.image_tokens(images, visible=self._hide_patches(draws)[0])

    def _match(
        self, images: Tensor, samples: Sequence[DataSample], noise: Noise, first: _MaskedPass | None
    ) -> HeadOutput:
        """The paper's ITM pass, in which some images get a false caption."""
        texts, matched = swap_texts(samples, noise, self.itm_head.swap_ratio)
        tokens = self.tokenize(texts)
        if first is None or not self.shared_pass:
            image = self._matching_image(images, noise, first)
            states = self.cls_states(image, tokens.ids, tokens.mask)
        elif matched.all():
            states = first.cls_states
        else:
            ids, _ = self._mask_text(tokens, noise)
            swapped = (~matched).nonzero()[:, 0]
            image = self._matching_image(images, noise, first, swapped)
            false = self.cls_states(image, ids[swapped], tokens.mask[swapped])
            states = first.cls_states.index_copy(0, self.on_device(swapped), false)
        return self.itm_head.score(states, self.on_device(matched))

    def _match_in_batch(
        self, images: Tensor, samples: Sequence[DataSample], noise: Noise, first: _MaskedPass | None
    ) -> dict[str, HeadOutput]:
        """The ITM pass over each image's own caption and `negatives` others. Stems run once."""
        if first is not None and self.shared_pass:
            image, text, own_states = first
        else:
            tokens = self.tokenize([sample.text for sample in samples])
            image = self._matching_image(images, noise, first)
            text = self.text_tokens(tokens.ids, tokens.mask)
            own_states = self.fused_cls_states(image, text)
        image_rows, text_rows = map(self.on_device, rows_of_false_texts(samples, self.negatives))
        false_states = own_states[:0]
        if len(image_rows):
            false_states = self.fused_cls_states(image.select(image_rows), text.select(text_rows))
        outcomes = {'itm': self.itm_head.score_against(own_states, false_states, image_rows)}
        if head := self.stem_contrastive_head:
            pairs = [(sample.get('img_path', sample.text), sample.text) for sample in samples]
            seen = head.project(IMAGE, image.states, image.mask)
            read = head.project(TEXT, text.states, text.mask)
            outcomes['stem_contrastive'] = HeadOutput(head.loss(seen, read, pairs)[None])
        return outcomes

    def _match_and_align(
        self, images: Tensor, samples: Sequence[DataSample], noise: Noise, first: _MaskedPass | None
    ) -> dict[str, HeadOutput]:
        image = self._matching_image(images, noise, first)
        texts, matched = swap_texts(samples, noise, self.itm_head.swap_ratio)
        tokens, matched = self.tokenize(texts), self.on_device(matched)
        encoding = self.backbone.fuse(image, self.text_tokens(tokens.ids, tokens.mask))
        return {
            'itm': self.itm_head.score(encoding.text[:, 0], matched),
            'wpa': self.wpa_head.score(encoding, self.on_device(tokens.word_ids >= 0), matched),
        }
