"""What all tasks share: the encoder, the tokenizer and a self-describing state dict."""

import inspect
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.model import BaseModel
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from vlc_mm.checkpoints import Checkpoint, CheckpointLoadingMixin, metadata
from vlc_mm.checkpoints.checkpoint import IMAGENET_PIXELS
from vlc_mm.checkpoints.converters import siglip
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.staged import (
    Encoding,
    Images,
    ImageTokens,
    StagedBackbone,
    TextTokens,
)
from vlc_mm.models.preprocessor import VLCDataPreprocessor
from vlc_mm.models.tasks.spec import TaskSpec
from vlc_mm.models.tasks.stem_memory import StemMemory
from vlc_mm.text import Tokens

# About 400 photos of 224 pixels, or 280 of 384.
_STEM_MEMORY_BYTES = 2**29


class SharedMetadata:
    """What a model learns of after it is built. Its copies share it, since EMA copies it first."""

    def __init__(self) -> None:
        self.tokenizer: Any = None
        self.facts: dict[str, Any] = {}

    def __deepcopy__(self, memo: dict) -> 'SharedMetadata':
        return self


@MODELS.register_module()
class VLCTask(CheckpointLoadingMixin, BaseModel):
    """The encoder and its tokenizer. A task adds heads, `loss` and `predict`.

    Args:
        backbone: The config of a `VLCEncoder`, a `SigLIPEncoder` or a `FrozenViTEncoder`.
        tokenizer: A Hugging Face name or folder, or a `vocab.txt`. It is read at first use, and
            not at all after loading a checkpoint that brings its own vocabulary.
        data_preprocessor: Unless it gives a `mean` and `std`, a checkpoint's are taken.
    """

    spec = TaskSpec()
    text_field = 'text'
    takes_padding = False
    takes_image_tokens = False
    has_head_weights = True
    has_optional_heads = False
    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> 'VLCTask':
        # Whatever a subclass takes is noted here, so that a checkpoint can rebuild its model.
        model = super().__new__(cls)
        names = [*inspect.signature(cls.__init__).parameters][1:]
        vars(model)['arguments'] = metadata.storable(dict(zip(names, args, strict=False)) | kwargs)
        return model

    def __init__(
        self,
        backbone: dict,
        tokenizer: str = 'google-bert/bert-base-uncased',
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        preprocessor = {'type': VLCDataPreprocessor, **(data_preprocessor or {})}
        super().__init__(MODELS.build(preprocessor), init_cfg)
        self.backbone: StagedBackbone = MODELS.build(backbone)
        self.data_preprocessor.identifies_images = self.backbone.has_deep_stems
        self.tokenizer_source = tokenizer
        self._shared = SharedMetadata()
        self._pixels_are_set = bool({'mean', 'std'} & set(preprocessor))
        if self._pixels_are_set:
            pixels = {key: preprocessor.get(key, usual) for key, usual in IMAGENET_PIXELS.items()}
            self._shared.facts['pixels'] = metadata.storable(pixels)
        self._spare_room = 4096 + self.backbone.tokenizer_class.room(self.backbone.vocab_size)
        self._truncated = 0
        self.targets_per_batch: float | None = None
        # From host token ids and masks to the frozen text stem's states, or None if it lacks any.
        self.cached_text_states: Callable[[Tensor, Tensor], Tensor | None] | None = None
        self._stem_memory: StemMemory | None = None

    @classmethod
    def infer_arguments(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the constructor arguments that the weights show, beside the backbone.

        They are used only where the checkpoint stores no config for this class.
        """
        return {}

    @classmethod
    def inference_task(cls, checkpoint: Checkpoint) -> str | None:
        """Name the class that predicts with this task's checkpoints, or None for this one."""
        return None

    def build_head(self, config: dict | None, **defaults: Any) -> Any:
        return MODELS.build({'in_channels': self.backbone.width, **defaults, **(config or {})})

    @property
    def tokenizer(self) -> Any:
        if self._shared.tokenizer is None:
            tokenizer = self.backbone.tokenizer_class.load(self.tokenizer_source)
            if len(tokenizer.vocabulary) > self.backbone.vocab_size:
                raise InputError(
                    f'The tokenizer {self.tokenizer_source} has {len(tokenizer.vocabulary)} '
                    f'tokens, and the encoder {self.backbone.vocab_size}. '
                    'Raise model.backbone.vocab_size.'
                )
            self._shared.tokenizer = tokenizer
        return self._shared.tokenizer

    def texts_of(self, samples: Sequence[DataSample]) -> list[str]:
        for sample in samples:
            if not sample.get(self.text_field, '').strip():
                raise InputError(
                    f'The sample of {sample.get("img_path", "an image")} has no {self.text_field}. '
                    'Give one, and name it among the algorithm_keys of PackInputs.'
                )
        return [sample.get(self.text_field) for sample in samples]

    def tokenize(self, texts: str | Sequence[str]) -> Tokens:
        texts = [texts] if isinstance(texts, str) else texts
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

    def before_update(self, batches: Sequence[tuple[dict, int]]) -> None:
        """Look over a whole optimiser update before any of its losses is computed.

        Args:
            batches: This rank's micro-batches, each with the position of its first sample in the
                stream of training samples.
        """

    def on_device(self, tensor: Tensor) -> Tensor:
        device = self.data_preprocessor.device
        if tensor.is_cpu and torch.device(device).type == 'cuda':
            tensor = tensor.contiguous().pin_memory()  # Any other copy may wait for the device.
        return tensor.to(device, non_blocking=True)

    def text_inputs(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """Host tensors, trimmed to the longest text and moved. No padding means no mask."""
        length = int(mask.sum(dim=1).max())
        ids, mask = ids[:, :length], mask[:, :length]
        return self.on_device(ids), None if mask.all() else self.on_device(mask)

    def patch_mask(self, images: Any, samples: Sequence[DataSample]) -> Tensor | None:
        """`(images, rows, columns)`, false where the preprocessor padded, or None if it did not."""
        if 'unpadded_shapes' not in samples[0]:
            return None
        shapes = [shape for sample in samples for shape in sample.unpadded_shapes]
        mask = torch.zeros(len(shapes), *self.backbone.grid_of(images.shape[-2:]), dtype=torch.bool)
        for real, (rows, columns) in zip(mask, map(self.backbone.grid_of, shapes), strict=True):
            real[:rows, :columns] = True
        return self.on_device(mask)

    def needs_pixels(self, mode: str) -> bool:
        """Whether `loss` or `predict`, as `mode` says, must be given pixels.

        If not, it may get `ImageTokens` instead: from the cache on disk, or computed once for a
        photo that occurs several times. The methods here take either.
        """
        return not self.takes_image_tokens

    @contextmanager
    def remembering_stems(self) -> Iterator[None]:
        """Keep recent photos' stems from batch to batch. The weights must not change meanwhile."""
        outer, self._stem_memory = self._stem_memory, StemMemory(_STEM_MEMORY_BYTES)
        try:
            yield
        finally:
            self._stem_memory = outer

    def grid_of(self, images: Images) -> tuple[int, int]:
        """The (rows, columns) of patches."""
        if isinstance(images, ImageTokens):
            return images.grid
        return self.backbone.grid_of(images.shape[-2:])

    def image_tokens(self, images: Images, **options: Any) -> ImageTokens:
        """Run the image stem, with its `options`, unless that has been done."""
        if isinstance(images, ImageTokens):
            return images
        return self.backbone.image_stem(images, **options)

    def text_tokens(self, ids: Tensor, mask: Tensor) -> TextTokens:
        """Run the text stem on host tokens `(B, T)`, once for each distinct text."""
        if self.cached_text_states and (states := self.cached_text_states(ids, mask)) is not None:
            token_ids, token_mask = self.text_inputs(ids, mask)
            return TextTokens(self.on_device(states).float(), token_mask, token_ids)
        if self.backbone.has_deep_stems:
            distinct, index = torch.stack([ids, mask], dim=1).unique(dim=0, return_inverse=True)
            if len(distinct) < len(ids):
                inputs = self.text_inputs(distinct[:, 0], distinct[:, 1].bool())
                return self.backbone.text_stem(*inputs).select(self.on_device(index))
        return self.backbone.text_stem(*self.text_inputs(ids, mask))

    def fused_cls_states(self, image: ImageTokens, text: TextTokens) -> Tensor:
        """`(B, D)`, with nothing else computed in the last block."""
        rows = text.states.new_zeros(text.states.shape[0], 1, dtype=torch.long)
        return self.backbone.fuse(image, text, rows, read_patches=False).text[:, 0]

    def cls_states(
        self,
        images: Images,
        ids: Tensor,
        mask: Tensor,
        image_index: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`(B, D)` from host tokens. Text i meets image i, or else image `image_index[i]`."""
        image = self.image_tokens(images, **options)
        image = image if image_index is None else image.select(image_index)
        return self.fused_cls_states(image, self.text_tokens(ids, mask))

    def in_full_precision(self, head: nn.Module, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return head(states.to(next(head.parameters()).dtype))

    def encode(
        self,
        images: Images,
        token_ids: Tensor | None = None,
        token_mask: Tensor | None = None,
        patch_mask: Tensor | None = None,
    ) -> Encoding:
        """The states of normalised RGB `images` `(B, 3, H, W)` and their tokens `(B, T)`.

        Masks are false on padding; `patch_mask` is `(B, rows, columns)`.
        """
        image = self.image_tokens(images, patch_mask=patch_mask)
        text = None if token_ids is None else self.backbone.text_stem(token_ids, token_mask)
        return self.backbone.fuse(image, text)

    def forward(
        self,
        images: Any,
        data_samples: Sequence[DataSample] | None = None,
        mode: str = 'tensor',
        image_keys: Sequence[Hashable] | None = None,
    ) -> Any:
        padded = data_samples and 'unpadded_shapes' in data_samples[0]
        if padded and not (self.takes_padding and self.backbone.takes_padding):
            raise InputError(
                "A batch's images differ in size, which this model cannot take. Give the pipeline "
                'a StretchImage or a crop.'
            )
        if mode == 'tensor':
            if data_samples is None:
                return self.encode(images)
            tokens = self.tokenize([sample.get(self.text_field) for sample in data_samples])
            inputs = self.text_inputs(tokens.ids, tokens.mask)
            return self.encode(images, *inputs, self.patch_mask(images, data_samples))
        if mode not in ('loss', 'predict') or data_samples is None:
            raise InputError(
                f"mode is {mode!r}. Use 'tensor', or 'loss' or 'predict' with samples."
            )
        if not hasattr(self, mode):
            raise InputError(f'A {type(self).__name__} has no {mode}. Use a model for your task.')
        if image_keys and not padded and not self.needs_pixels(mode):
            memory = (mode == 'predict' and self._stem_memory) or StemMemory()
            images = memory.image_stem(self.backbone, images, image_keys)
        return getattr(self, mode)(images, data_samples)

    def forward_onnx(self, image: ImageTokens, text: TextTokens) -> dict[str, Tensor]:
        """Compute the outputs of an exported file, by name, from the output of both stems.

        A task that sets `spec.onnx_task` implements this. It is traced, so it must not branch on
        the values of tensors, nor take their `len`.
        """
        raise NotImplementedError

    def require_can_predict(self) -> None:
        """Raise `InputError` if the model lacks something, other than weights, to predict."""

    def require_trained(self) -> None:
        """Refuse to predict with a part that the loaded checkpoint did not train."""
        if (report := self.load_report) is None:
            return
        if report.kind == siglip.KIND:
            siglip.require_nothing_new(report.source, report.new)
        # Without weights of its own, a task has only the checkpoint's word that it was trained.
        elif report.new or not self.has_head_weights:
            metadata.require_task(self, report.kind, report.source)
        report.require_trained(report.new)

    def get_layer_depth(self, param_name: str) -> tuple[int, int]:
        return self.backbone.get_layer_depth(param_name, 'backbone.')

    def encoder_settings(self) -> dict[str, Any]:
        return self.backbone.encoder_settings()

    def resolved_arguments(self) -> dict[str, dict[str, Any]]:
        """For each part, the arguments that a checkpoint records even if the config has none."""
        return {'backbone': self.backbone.resolved_arguments()}

    def get_extra_state(self) -> Tensor:
        known, task = self._shared.tokenizer, type(self).__name__
        model = {'type': task, **self.arguments}
        # A resumed run's config states these, and its checkpoints must equal an unbroken run's.
        for part, resolved in self.resolved_arguments().items():
            model[part] = {**(model.get(part) or {}), **resolved}
        if known:
            model.pop('tokenizer', None)
        return metadata.pack(
            room=self._spare_room,
            task=task,
            encoder=self.encoder_settings(),
            tokenizer=known and known.settings(),
            model=metadata.storable(model),
            **self._shared.facts,
        )

    def set_extra_state(self, state: Tensor) -> None:
        self.adopt(metadata.unpack(state))

    def adopt(self, fields: metadata.CheckpointMetadata) -> None:
        """Take from a checkpoint's description what its weights were trained with."""
        if tokenizer := fields.get('tokenizer'):
            self._shared.tokenizer = self.backbone.tokenizer_class(**tokenizer)
        if (pixels := fields.get('pixels')) and not self._pixels_are_set:
            self._shared.facts['pixels'] = pixels
            for name, values in pixels.items():
                if (buffer := getattr(self.data_preprocessor, name, None)) is not None:
                    buffer.copy_(torch.tensor(values).view_as(buffer))
