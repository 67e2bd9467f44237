"""`VLCTask`, the base class of every task: it runs a backbone on batches of samples."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.logging import MMLogger
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from vlc_mm.errors import InputError
from vlc_mm.models.backbones.staged import Encoding, Images, ImageTokens, TextTokens
from vlc_mm.models.tasks.self_describing import SelfDescribingModel
from vlc_mm.models.tasks.spec import TaskSpec
from vlc_mm.models.tasks.stem_lru import StemLRUCache
from vlc_mm.ops.transfer import to_device
from vlc_mm.text import Tokens

_STEM_CACHE_BYTES = 2**29  # About 400 images of 224 pixels, or 280 of 384.


@MODELS.register_module()
class VLCTask(SelfDescribingModel):
    """The base class of the tasks. On its own, it is a backbone and a tokenizer with no head.

    To add a task, write a subclass that builds its heads in `__init__` and passes the arguments
    below to this class. Then implement one or both of these methods, which `forward` calls:

    - `loss(images, data_samples)` returns a dict of scalar tensors. Those with 'loss' in their
      name are summed and optimized, and the others are only logged.
    - `predict(images, data_samples)` sets `pred_*` fields on the samples, and returns them.

    `images` is normalized RGB `(B, 3, H, W)` on the model's device. To classify each image with its
    text, pass `self.fuse_cls_states(*self.run_stems(images, data_samples))` to a head. (The stems
    are the parts of the backbone that see only the image, or only the text.)

    Everything else is optional. You can set the class attributes below, and override
    `count_targets`, `before_update`, `get_layer_depth`, `needs_pixels`, `require_can_predict` and
    `forward_onnx`. The methods for saving and loading checkpoints come from the base class,
    `SelfDescribingModel`.

    Args:
        backbone: The config of a `VLCEncoder`, a `SigLIPEncoder` or a `FrozenViTEncoder`, or of
            MMPretrain's `LoRAModel` around one.
        tokenizer: A Hugging Face name or folder, or a `vocab.txt`. The tokenizer is loaded on first
            use. If a loaded checkpoint stores a vocabulary, this argument is ignored.
        data_preprocessor: The config of a `VLCDataPreprocessor`. Unless it sets `mean` or `std`,
            they are taken from the loaded checkpoint.
        init_cfg: MMEngine's initialization config.

    Attributes:
        spec: How inference, export and the command line should treat this task.
        text_field: The field of a `DataSample` that contains its text.
        takes_padding: Whether a batch's images may differ in size. The task must then pass
            `patch_mask` to the image stem, as `run_stems` does.
        takes_image_tokens: Whether `loss` and `predict` accept the image stem's output in place of
            pixels, so that this output can be cached. Set it to True if both methods use `images`
            only as an argument to methods of `VLCTask`.
        has_optional_heads: Whether a config may leave heads out, as in pretraining.
        targets_per_batch: Set by the training loop; see `count_targets`.
        cached_text_states: Set by `StemCacheHook`. It maps CPU token ids and masks `(B, T)` to a
            frozen text stem's hidden states, or to None if any of the texts is not cached.
    """

    spec = TaskSpec()
    text_field = 'text'
    takes_padding = False
    takes_image_tokens = False
    has_optional_heads = False

    def __init__(
        self,
        backbone: dict,
        tokenizer: str = 'google-bert/bert-base-uncased',
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(backbone, tokenizer, data_preprocessor, init_cfg)
        self.data_preprocessor.hash_images = self.backbone.has_deep_stems
        self.targets_per_batch: float | None = None
        self.cached_text_states: Callable[[Tensor, Tensor], Tensor | None] | None = None
        self._stem_cache: StemLRUCache | None = None
        self._num_truncated = 0

    def build_head(self, config: dict | None, **defaults: Any) -> Any:
        """Build a head from `config`. `defaults` and the backbone's width fill in missing keys."""
        return MODELS.build({'in_channels': self.backbone.width, **defaults, **(config or {})})

    def forward(
        self,
        images: Any,
        data_samples: Sequence[DataSample] | None = None,
        mode: str = 'tensor',
        image_keys: Sequence[Hashable] | None = None,
    ) -> Any:
        """Run the model on a batch from the data preprocessor.

        Args:
            images: Normalized RGB `(B, 3, H, W)`, or the image stem's output from a cache.
            data_samples: One sample for each image. Mode 'tensor' also works without them.
            mode: 'loss' and 'predict' return the result of the method of that name. 'tensor'
                returns the backbone's `Encoding`.
            image_keys: A hash of each image, so that the image stem runs once for equal images.
        """
        padded = data_samples and 'unpadded_shapes' in data_samples[0]
        if padded and not (self.takes_padding and self.backbone.takes_padding):
            raise InputError(
                "A batch's images differ in size, which this model does not support. Add a "
                'StretchImage or a crop to the pipeline.'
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
            cache = self._stem_cache if mode == 'predict' else None
            images = (cache or StemLRUCache()).run(self.backbone, images, image_keys)
        return getattr(self, mode)(images, data_samples)

    # From samples to tensors.

    def texts_of(self, samples: Sequence[DataSample]) -> list[str]:
        """Return each sample's `text_field`, and raise `InputError` if one is missing or blank."""
        for sample in samples:
            if not sample.get(self.text_field, '').strip():
                raise InputError(
                    f'The sample of {sample.get("img_path", "an image")} has no {self.text_field}. '
                    'Give one, and name it among the algorithm_keys of PackInputs.'
                )
        return [sample.get(self.text_field) for sample in samples]

    def tokenize(self, texts: str | Sequence[str]) -> Tokens:
        """Tokenize on the CPU. Log the 1st, 10th, 100th, ... text that has to be truncated."""
        texts = [texts] if isinstance(texts, str) else texts
        tokens = self.tokenizer(texts, self.backbone.max_text_length)
        for index in tokens.truncated:
            self._num_truncated += 1
            if str(self._num_truncated).rstrip('0') == '1':
                MMLogger.get_current_instance().warning(
                    f'{self._num_truncated} text(s) so far were cut to max_text_length='
                    f'{self.backbone.max_text_length} tokens, such as {texts[index][:80]!r}.'
                )
        return tokens

    def on_device(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the model's device, without waiting for the device's queued work."""
        return to_device(tensor, self.data_preprocessor.device)

    def text_inputs(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """Trim CPU token ids and masks `(B, T)` to the longest text, and move both to the device.

        Returns:
            The ids and the mask on the model's device. The mask is None if nothing is padded.
        """
        length = int(mask.sum(dim=1).max())
        ids, mask = ids[:, :length], mask[:, :length]
        return self.on_device(ids), None if mask.all() else self.on_device(mask)

    def grid_of(self, images: Images) -> tuple[int, int]:
        """Return the (rows, columns) of patches in each image of a batch."""
        if isinstance(images, ImageTokens):
            return images.grid
        return self.backbone.grid_of(images.shape[-2:])

    def patch_mask(self, images: Images, samples: Sequence[DataSample]) -> Tensor | None:
        """Mark the patches that are not the data preprocessor's padding.

        Returns:
            Booleans `(images, rows, columns)`, or None if the batch was not padded.
        """
        if 'unpadded_shapes' not in samples[0]:
            return None
        shapes = [shape for sample in samples for shape in sample.unpadded_shapes]
        masks = torch.zeros(len(shapes), *self.grid_of(images), dtype=torch.bool)
        for mask, (rows, columns) in zip(masks, map(self.backbone.grid_of, shapes), strict=True):
            mask[:rows, :columns] = True
        return self.on_device(masks)

    # Running the backbone.

    def run_image_stem(self, images: Images, **options: Any) -> ImageTokens:
        """Run the backbone's `image_stem` with `options`, unless `images` is already its output."""
        if isinstance(images, ImageTokens):
            return images
        return self.backbone.image_stem(images, **options)

    def run_text_stem(self, ids: Tensor, mask: Tensor) -> TextTokens:
        """Run the backbone's `text_stem` on CPU token ids and their mask `(B, T)`.

        Cached hidden states are used if every text in the batch is cached. Otherwise, if the
        backbone's `has_deep_stems` is true, identical texts are encoded only once.
        """
        if self.cached_text_states and (states := self.cached_text_states(ids, mask)) is not None:
            token_ids, token_mask = self.text_inputs(ids, mask)
            return TextTokens(self.on_device(states).float(), token_mask, token_ids)
        if self.backbone.has_deep_stems:
            distinct, index = torch.stack([ids, mask], dim=1).unique(dim=0, return_inverse=True)
            if len(distinct) < len(ids):
                inputs = self.text_inputs(distinct[:, 0], distinct[:, 1].bool())
                return self.backbone.text_stem(*inputs).select(self.on_device(index))
        return self.backbone.text_stem(*self.text_inputs(ids, mask))

    def run_stems(
        self, images: Images, samples: Sequence[DataSample]
    ) -> tuple[ImageTokens, TextTokens]:
        """Run both stems on the arguments of `loss` or `predict`. The images may be padded."""
        tokens = self.tokenize(self.texts_of(samples))
        image = self.run_image_stem(images, patch_mask=self.patch_mask(images, samples))
        return image, self.run_text_stem(tokens.ids, tokens.mask)

    def fuse_cls_states(self, image: ImageTokens, text: TextTokens) -> Tensor:
        """Fuse image i with text i, and return the hidden states `(B, D)` of [CLS].

        To save time, the last block computes its output only for [CLS].
        """
        rows = text.states.new_zeros(text.states.shape[0], 1, dtype=torch.long)
        return self.backbone.fuse(image, text, rows, read_patches=False).text[:, 0]

    def cls_states(self, images: Images, ids: Tensor, mask: Tensor, **options: Any) -> Tensor:
        """Run both stems and the fusion, and return the hidden states `(B, D)` of [CLS].

        Args:
            images: Normalized RGB `(N, 3, H, W)`, or the image stem's output.
            ids: Token ids `(B, T)` on the CPU.
            mask: Booleans `(B, T)` on the CPU, false on padding.
            **options: Arguments of the backbone's `image_stem`. You can also pass `image_index`
                `(B,)`, which is the index of each text's image. By default, text i is paired with
                image i.
        """
        image_index = options.pop('image_index', None)
        image = self.run_image_stem(images, **options)
        if image_index is not None:
            image = image.select(image_index)
        return self.fuse_cls_states(image, self.run_text_stem(ids, mask))

    def encode(
        self,
        images: Images,
        token_ids: Tensor | None = None,
        token_mask: Tensor | None = None,
        patch_mask: Tensor | None = None,
    ) -> Encoding:
        """Compute the hidden states of every token and patch. All inputs are on the device.

        Args:
            images: Normalized RGB `(B, 3, H, W)`, or the image stem's output.
            token_ids: `(B, T)`, or None to encode the images alone.
            token_mask: `(B, T)`, false on padding.
            patch_mask: `(B, rows, columns)`, false on padding.
        """
        image = self.run_image_stem(images, patch_mask=patch_mask)
        text = None if token_ids is None else self.backbone.text_stem(token_ids, token_mask)
        return self.backbone.fuse(image, text)

    def extract_feat(self, images: Tensor) -> tuple[Tensor]:
        """Encode images `(B, 3, H, W)` alone, for MMPretrain's `get_flops.py`.

        Returns:
            A tuple whose only element is the mean of the patches' hidden states `(B, D)`.
        """
        return (self.encode(images).patches.mean(dim=1),)

    def in_full_precision(self, head: nn.Module, states: Tensor) -> Tensor:
        """Apply `head` to `states` in the dtype of its weights, with autocast off."""
        with torch.autocast(states.device.type, enabled=False):
            return head(states.to(next(head.parameters()).dtype))

    @contextmanager
    def reuse_image_stems(self) -> Iterator[None]:
        """Return a context in which prediction caches the image stem's output across batches.

        The weights must not change inside the context.
        """
        outer_cache, self._stem_cache = self._stem_cache, StemLRUCache(_STEM_CACHE_BYTES)
        try:
            yield
        finally:
            self._stem_cache = outer_cache

    # Hooks for training, inference and export.

    def count_targets(self, samples: Sequence[DataSample]) -> int:
        """Count the loss terms of these samples. The default is one term per sample.

        Override this method if a sample can have several terms, such as one per masked token.

        The training loop counts the terms of a whole optimizer update, and sets `targets_per_batch`
        to the average count per micro-batch. Divide your summed loss by that value. Every term then
        has the same weight, with or without gradient accumulation. The loop calls this method
        during the previous update, so the count must depend only on the samples.
        """
        return len(samples)

    def before_update(self, batches: Sequence[tuple[dict, int]]) -> None:
        """Inspect a whole optimizer update before any of its losses is computed.

        Args:
            batches: This rank's micro-batches, each with the position of its first sample in the
                stream of training samples.
        """

    def get_layer_depth(self, param_name: str) -> tuple[int, int]:
        """Return a parameter's layer and the number of layers, for learning rate decay."""
        return self.backbone.get_layer_depth(param_name, 'backbone.')

    def needs_pixels(self, mode: str) -> bool:
        """Return whether `mode`, 'loss' or 'predict', needs pixels rather than `ImageTokens`.

        The default is `not takes_image_tokens`. Override this method if only one of the two modes
        needs pixels.
        """
        return not self.takes_image_tokens

    def require_can_predict(self) -> None:
        """Raise `InputError` if something that prediction needs is missing.

        An example is the answer list for VQA. This method does not check the weights.
        """

    def forward_onnx(self, image: ImageTokens, text: TextTokens) -> dict[str, Tensor]:
        """Compute the named outputs of the ONNX model from the outputs of both stems.

        A task that sets `spec.onnx_task` implements this. The method is traced, so it must not
        branch on tensor values or call `len` on a tensor.
        """
        raise NotImplementedError
