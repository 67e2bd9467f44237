"""What all tasks share: the encoder, the tokenizer and a self-describing state dict."""

import logging
from collections.abc import Sequence
from typing import Any

from mmengine.logging import print_log
from mmengine.model import BaseModel
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.checkpoints import FitsCheckpoints, description
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.encoder import VLCEncoder
from vlc_mm.models.preprocessor import VLCDataPreprocessor
from vlc_mm.text import Tokens, WordPieceTokenizer


class _TokenizerSlot:
    """Shared with a model's copies, since EMA copies the model before any vocabulary is read."""

    tokenizer: WordPieceTokenizer | None = None

    def __deepcopy__(self, memo: dict) -> '_TokenizerSlot':
        return self


class VLCTask(FitsCheckpoints, BaseModel):
    """A task adds heads, `loss` and `predict`.

    Args:
        backbone: The config of a `VLCEncoder`.
        tokenizer: A Hugging Face name or folder, or a `vocab.txt`. It is read at first use, and
            not at all after loading a checkpoint of ours, which brings its own vocabulary.
    """

    def __init__(
        self,
        backbone: dict,
        tokenizer: str = 'google-bert/bert-base-uncased',
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        preprocessor = {'type': VLCDataPreprocessor, **(data_preprocessor or {})}
        super().__init__(MODELS.build(preprocessor), init_cfg)
        self.backbone: VLCEncoder = MODELS.build(backbone)
        self.tokenizer_source = tokenizer
        self._slot = _TokenizerSlot()
        self._truncated = 0
        self.targets_per_batch: float | None = None

    @property
    def tokenizer(self) -> WordPieceTokenizer:
        if self._slot.tokenizer is None:
            tokenizer = WordPieceTokenizer.load(self.tokenizer_source)
            if len(tokenizer.vocabulary) > self.backbone.vocab_size:
                raise InputError(
                    f'The tokenizer {self.tokenizer_source} has {len(tokenizer.vocabulary)} '
                    f'tokens, and the encoder {self.backbone.vocab_size}. '
                    'Raise model.backbone.vocab_size.'
                )
            self._slot.tokenizer = tokenizer
        return self._slot.tokenizer

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        tokens = self.tokenizer(texts, self.backbone.max_text_length)
        for index in tokens.truncated:
            self._truncated += 1
            if str(self._truncated).rstrip('0') == '1':  # The 1st, 10th, 100th, ...
                print_log(
                    f'{self._truncated} text(s) so far were cut to max_text_length='
                    f'{self.backbone.max_text_length} tokens, such as {texts[index][:80]!r}.',
                    logger='current',
                    level=logging.WARNING,
                )
        return tokens

    def count_targets(self, samples: Sequence[DataSample]) -> int:
        """The number of terms in a loss whose terms vary from sample to sample.

        The loop sets `targets_per_batch` to a batch's even share of an update's. Dividing by that
        weighs all terms alike, however the update is split.
        """
        return len(samples)

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.data_preprocessor.device, non_blocking=True)

    def text_inputs(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """Host tensors, trimmed to the longest text and moved. No padding means no mask."""
        length = int(mask.sum(dim=1).max())
        ids, mask = ids[:, :length], mask[:, :length]
        return self.on_device(ids), None if mask.all() else self.on_device(mask)

    def forward(
        self, images: Tensor, data_samples: Sequence[DataSample] | None = None, mode: str = 'tensor'
    ) -> Any:
        if mode == 'tensor':
            if data_samples is None:
                return self.backbone(images)
            tokens = self.tokenize([sample.text for sample in data_samples])
            return self.backbone(images, *self.text_inputs(tokens.ids, tokens.mask))
        if mode not in ('loss', 'predict') or data_samples is None:
            raise InputError(
                f"mode is {mode!r}. Use 'tensor', or 'loss' or 'predict' with samples."
            )
        return getattr(self, mode)(images, data_samples)

    def get_layer_depth(self, param_name: str) -> tuple[int, int]:
        return self.backbone.get_layer_depth(param_name, 'backbone.')

    def encoder_settings(self) -> dict[str, Any]:
        return self.backbone.encoder_settings()

    def get_extra_state(self) -> Tensor:
        known = self._slot.tokenizer
        return description.pack(
            room=1024 + 16 * self.backbone.vocab_size,
            task=type(self).__name__,
            encoder=self.encoder_settings(),
            tokenizer=known and {'vocabulary': known.vocabulary, 'lowercase': known.lowercase},
        )

    def set_extra_state(self, state: Tensor) -> None:
        if tokenizer := description.unpack(state)['tokenizer']:
            self._slot.tokenizer = WordPieceTokenizer(**tokenizer)
