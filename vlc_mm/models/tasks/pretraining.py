"""Pretraining with MLM, MIM and ITM (section 3.4)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.errors import InputError
from vlc_mm.models.backbones.encoder import require_vlc_encoder
from vlc_mm.models.backbones.staged import Encoding, ImageTokens
from vlc_mm.models.heads.outcome import Outcome
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.corruption import Noise, swap_texts
from vlc_mm.ops.masking import choose_tokens, corrupt_tokens, split_patches, true_positions
from vlc_mm.text import Tokens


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
    """

    def __init__(
        self,
        backbone: dict,
        mlm_head: dict | None = None,
        mim_head: dict | None = None,
        itm_head: dict | None = None,
        shared_pass: bool = False,
        wpa_head: dict | None = None,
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
    ) -> tuple[dict[str, Outcome], list[int]]:
        """Each objective's outcome, and the number of masked tokens in each text."""
        rows, columns = self.backbone.grid_of(images.shape[-2:])
        noise = Noise.draw(samples, self.backbone.max_text_length, rows * columns, fixed)
        outcomes: dict[str, Outcome] = {}
        masked_counts, cls_states, reusable = [], None, None
        if self.mlm_head or self.mim_head:
            tokens = self.tokenize([sample.text for sample in samples])
            visible, hidden = self._hide_patches(noise.patches)
            image = self.image_tokens(images, visible=visible)
            encoding, outcomes, chosen = self._predict_tokens(image, tokens, noise)
            if self.mim_head:
                outcomes['mim'] = self.mim_head.score(encoding, images, visible, hidden)
            masked_counts, cls_states = chosen.sum(dim=1).tolist(), encoding.text[:, 0]
            reusable = image if self.backbone.has_deep_stems else None

        def matching_image(rows: Tensor | None = None) -> ImageTokens:
            if reusable is not None:
                return reusable if rows is None else reusable.select(self.on_device(rows))
            own, draws = images, noise.matching_patches
            if rows is not None:
                own, draws = images[self.on_device(rows)], draws[rows]
            return self.image_tokens(own, visible=self._hide_patches(draws)[0])

        if self.wpa_head:
            outcomes.update(self._match_and_align(matching_image(), samples, noise))
        elif self.itm_head:
            shared = cls_states if self.shared_pass else None
            outcomes['itm'] = self._match(matching_image, samples, noise, shared)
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
        self, image: ImageTokens, tokens: Tokens, noise: Noise
    ) -> tuple[Encoding, dict[str, Outcome], Tensor]:
        """The pass over masked pairs: its states, MLM's outcome, and the masked tokens `(B, T)`."""
        ids, chosen = self._mask_text(tokens, noise)
        read = chosen.clone()
        read[:, 0] = True
        rows, text = true_positions(read), self.text_tokens(ids, tokens.mask)
        encoding = self.backbone.fuse(image, text, self.on_device(rows), bool(self.mim_head))
        outcomes = {}
        if self.mlm_head:
            masked = self.on_device(chosen.gather(1, rows).flatten().nonzero()[:, 0])
            states = encoding.text.flatten(0, 1).index_select(0, masked)
            outcomes['mlm'] = self.mlm_head.score(states, self.on_device(tokens.ids[chosen]))
        return encoding, outcomes, chosen

    def _match(
        self,
        image_of: Callable[[Tensor | None], ImageTokens],
        samples: Sequence[DataSample],
        noise: Noise,
        shared: Tensor | None,
    ) -> Outcome:
        """The ITM pass. `shared` holds the first pass's [CLS] states, where they are reused."""
        texts, matched = swap_texts(samples, noise, self.itm_head.swap_ratio)
        tokens = self.tokenize(texts)
        if shared is None:
            states = self.cls_states(image_of(None), tokens.ids, tokens.mask)
        elif matched.all():
            states = shared
        else:
            ids, _ = self._mask_text(tokens, noise)
            swapped = (~matched).nonzero()[:, 0]
            false = self.cls_states(image_of(swapped), ids[swapped], tokens.mask[swapped])
            states = shared.index_copy(0, self.on_device(swapped), false)
        return self.itm_head.score(states, self.on_device(matched))

    def _match_and_align(
        self, image: ImageTokens, samples: Sequence[DataSample], noise: Noise
    ) -> dict[str, Outcome]:
        texts, matched = swap_texts(samples, noise, self.itm_head.swap_ratio)
        tokens, matched = self.tokenize(texts), self.on_device(matched)
        encoding = self.backbone.fuse(image, self.text_tokens(tokens.ids, tokens.mask))
        return {
            'itm': self.itm_head.score(encoding.text[:, 0], matched),
            'wpa': self.wpa_head.score(encoding, self.on_device(tokens.word_ids >= 0), matched),
        }
