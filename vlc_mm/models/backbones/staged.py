"""The interface of every backbone, and the types that pass between its three stages.

    images -> image_stem -> ImageTokens --+
                                          +--> fuse -> Encoding
    ids    -> text_stem  -> TextTokens  --+

A *stem* sees only one modality, so its output can be computed once and reused for every pair that
the image or the text is part of. In the paper's model the stems are only the embeddings.

In shapes, B is the batch size, T counts text tokens, P counts patches, and D is the width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from mmengine.logging import MMLogger
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.checkpoints import CheckpointLoadingMixin
from vlc_mm.checkpoints.adapters import adapter_mismatches
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.lora import apply_lora

_Tokens = TypeVar('_Tokens', bound='StemOutput')
# On a GPU, lengths that vary are rounded up to a multiple of this. cuDNN's attention builds a plan
# for each new shape, and the memory-efficient kernel copies a mask of any other length.
GPU_MULTIPLE = 8


@dataclass(frozen=True)
class StemOutput:
    """A batch of sequences from one stem.

    Attributes:
        states: Hidden states `(B, L, C)`. Their size C need not be the backbone's `width`.
        mask: Booleans `(B, L)`, false on padding, or None if there is no padding.
    """

    states: Tensor
    mask: Tensor | None

    def __len__(self) -> int:
        return len(self.states)

    def select(self: _Tokens, index: Tensor) -> _Tokens:
        """Return the batch entries at `index` `(N,)`, which may repeat."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: t.index_select(0, index) for name, t in tensors.items()})


@dataclass(frozen=True)
class TextTokens(StemOutput):
    """The text stem's output. The first token, [CLS], represents the whole text.

    Attributes:
        ids: The token ids `(B, T)`, for fusion blocks that have their own word embeddings.
    """

    ids: Tensor | None = None


@dataclass(frozen=True)
class ImageTokens(StemOutput):
    """The image stem's output: the class token if there is one, then the patches.

    Attributes:
        grid: The (rows, columns) of patches in the whole image.
    """

    grid: tuple[int, int]


# Normalised RGB pixels `(B, 3, H, W)`, or what the image stem has already made of them.
Images = Tensor | ImageTokens


@dataclass(frozen=True)
class Encoding:
    """A backbone's output: the last layer's hidden states, split by modality.

    Attributes:
        text: `(B, T, D)` with [CLS] first, or only the `output_rows` that were asked for.
        patches: `(B, P, D)` in row-major order, or only the visible patches, in the order given.
            It is empty if there was no image, or `read_patches` was false.
        class_token: The image's class token `(B, 1, D)`, or `(B, 0, D)` if there is none or
            `patches` is empty.
        grid: The (rows, columns) of patches in the whole image.
    """

    text: Tensor
    patches: Tensor
    class_token: Tensor
    grid: tuple[int, int]


def _get_mask(tokens: StemOutput) -> Tensor:
    if tokens.mask is None:
        return tokens.states.new_ones(tokens.states.shape[:2], dtype=torch.bool)
    return tokens.mask.bool()


def align_text(text: TextTokens, image_length: int = 0) -> TextTokens:
    """Pad a text until it and `image_length` tokens are together a multiple of `GPU_MULTIPLE`."""
    padding = -(text.states.shape[1] + image_length) % GPU_MULTIPLE
    return TextTokens(F.pad(text.states, (0, 0, 0, padding)), F.pad(_get_mask(text), (0, padding)))


def encode_jointly(
    blocks: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
    image: ImageTokens | None,
    text: TextTokens | None,
    output_rows: Tensor | None,
    read_patches: bool,
    class_tokens: int = 0,
) -> Encoding:
    """Concatenate a text and an image, run `blocks` on that sequence, and split the result.

    This is the paper's merged attention. Each backbone's `fuse` is built on it. On a GPU, `blocks`
    may see further masked tokens after the text, and further rows. The result has neither.

    Args:
        blocks: Called as `blocks(sequence, key_mask, rows)`, like `Transformer.forward`.
        image: As for `StagedBackbone.fuse`.
        text: As for `StagedBackbone.fuse`.
        output_rows: As for `StagedBackbone.fuse`.
        read_patches: As for `StagedBackbone.fuse`.
        class_tokens: The number of tokens that precede the patches in `image`.
    """
    if text is None or not text.states.is_cuda:
        return _encode_sequence(blocks, image, text, output_rows, read_patches, class_tokens)
    wanted = (text.states if output_rows is None else output_rows).shape[1]
    # A batch with no mask is left so, because flash attention takes none.
    if text.mask is not None or (image is not None and image.mask is not None):
        text = align_text(text, 0 if image is None else image.states.shape[1])
    if output_rows is not None and wanted > 1:  # [CLS] alone is one shape already.
        output_rows = F.pad(output_rows, (0, -wanted % GPU_MULTIPLE))
    encoding = _encode_sequence(blocks, image, text, output_rows, read_patches, class_tokens)
    return replace(encoding, text=encoding.text[:, :wanted])


def _encode_sequence(
    blocks: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
    image: ImageTokens | None,
    text: TextTokens | None,
    output_rows: Tensor | None,
    read_patches: bool,
    class_tokens: int,
) -> Encoding:
    parts = [part for part in (text, image) if part is not None]
    sequence = torch.cat([part.states for part in parts], dim=1)
    key_mask = None
    if any(part.mask is not None for part in parts):
        key_mask = torch.cat([_get_mask(part) for part in parts], dim=1)

    text_length = 0 if text is None else text.states.shape[1]
    rows = None
    if output_rows is not None or not read_patches:
        end = sequence.shape[1] if read_patches else text_length
        # Not len(), which would fix the batch size of an exported graph.
        all_rows = torch.arange(end, device=sequence.device).expand(sequence.shape[0], -1)
        text_rows = all_rows[:, :text_length] if output_rows is None else output_rows
        rows = torch.cat([text_rows, all_rows[:, text_length:]], dim=1)
        text_length = text_rows.shape[1]

    states = blocks(sequence, key_mask, rows)
    first_patch = text_length + class_tokens
    return Encoding(
        text=states[:, :text_length],
        patches=states[:, first_patch:],
        class_token=states[:, text_length:first_patch],
        grid=(0, 0) if image is None else image.grid,
    )


class StagedBackbone(CheckpointLoadingMixin, BaseModule):
    """The base class of the backbones. Tasks use only what is declared here.

    A subclass sets the attributes below, and implements `image_stem`, `text_stem`, `fuse`,
    `encoder_settings` and, for layer-wise learning rate decay, `get_layer_depth`. If it supports
    none of the optional arguments of `image_stem`, it can implement `_encode_patches` instead of
    `image_stem`.

    Attributes:
        width: The size of the hidden states that `fuse` returns.
        patch_size: The side of a patch in pixels.
        grid: The (rows, columns) of patches at the configured image size.
        vocab_size: The number of token ids that `text_stem` accepts.
        max_text_length: The maximum number of tokens in a text, special tokens included.
        has_deep_stems: Whether a stem contains transformer blocks in addition to embeddings. If so,
            its output is worth reusing.
        takes_padding: Whether the images of a batch may differ in size.
        tokenizer_class: The kind of tokenizer whose ids `text_stem` reads.
        has_lora: Whether the backbone has LoRA adapters, which `_add_lora` adds.
    """

    checkpoint_prefix = 'backbone.'
    width: int
    patch_size: int
    grid: tuple[int, int]
    vocab_size: int
    max_text_length: int
    has_deep_stems: bool
    takes_padding: bool
    tokenizer_class: Any
    has_lora = False
    _awaits_weights = False

    def _add_lora(
        self, lora: dict | None, pretrained: Sequence[nn.Module], blocks: Sequence[nn.Module]
    ) -> None:
        """Call `apply_lora`, unless `lora` is None."""
        if lora is not None:
            apply_lora(self, lora, pretrained, blocks)
            self.has_lora = self._awaits_weights = True

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        self._awaits_weights = False
        if self.has_lora and prefix:  # EMA's copy resumes first, and without the task's checks.
            for problem in adapter_mismatches(state_dict, self.state_dict(prefix=prefix)):
                raise InputError(f'The checkpoint {problem}')
        super()._load_from_state_dict(state_dict, prefix, *args)

    def train(self, mode: bool = True) -> Any:
        """Set the training mode. Warn once if LoRA is enabled but no weights have been loaded."""
        if mode and self._awaits_weights:
            self._awaits_weights = False
            MMLogger.get_current_instance().warning(
                'LoRA has frozen the backbone at random values. Give it weights with load_from.'
            )
        return super().train(mode)

    def image_stem(
        self,
        images: Tensor,
        patch_mask: Tensor | None = None,
        visible: Tensor | None = None,
        type_shift: Tensor | None = None,
    ) -> ImageTokens:
        """Compute the part of the encoding that depends on the images alone.

        Args:
            images: `(B, 3, H, W)`, normalised RGB.
            patch_mask: `(B, rows, columns)` or `(B, P)`, false on padded patches.
            visible: `(B, V)` indices of the patches to encode. The other patches are dropped, and
                take no computation.
            type_shift: `(B, D)`, added to each image's modality embedding. NLVR uses it to tell
                its two images apart.

        Raises:
            InputError: If an option is set, and the backbone supports only whole images.
        """
        if any(option is not None for option in (patch_mask, visible, type_shift)):
            raise InputError(
                f'A {type(self).__name__} does not support padded or hidden patches, nor a second '
                'image type. Use a VLCEncoder.'
            )
        grid = self.grid_of(images.shape[-2:])
        return ImageTokens(self._encode_patches(images, grid), None, grid)

    def _encode_patches(self, images: Tensor, grid: tuple[int, int]) -> Tensor:
        """Compute the image stem's hidden states `(B, P, C)` for whole, unpadded images."""
        raise NotImplementedError

    def text_stem(self, token_ids: Tensor, token_mask: Tensor | None = None) -> TextTokens:
        """Compute the part of the encoding that depends on the texts alone.

        Args:
            token_ids: `(B, T)`, with [CLS] first.
            token_mask: `(B, T)`, false on padding.
        """
        raise NotImplementedError

    def fuse(
        self,
        image: ImageTokens | None,
        text: TextTokens | None = None,
        output_rows: Tensor | None = None,
        read_patches: bool = True,
    ) -> Encoding:
        """Encode each image together with the text at the same index of the batch.

        Args:
            image: The output of `image_stem`, or None to encode the texts alone.
            text: The output of `text_stem`, or None to encode the images alone.
            output_rows: `(B, R)` indices of the text tokens whose states are needed. Default: all.
            read_patches: Whether the states of the patches are needed. If not, the last block
                skips them.
        """
        raise NotImplementedError

    def frozen_image_stem(self) -> nn.Module | None:
        """Return the image stem as a module if all its weights are frozen, or else None."""
        return None

    def frozen_text_stem(self) -> nn.Module | None:
        """Return the text stem as a module if all its weights are frozen, or else None."""
        return None

    def stem_settings(self) -> dict[str, Any]:
        """Return the settings that affect the output of the stems.

        When that output is cached, the cache key includes these settings, in addition to the
        weights and the input.
        """
        return self.encoder_settings()

    def resolved_arguments(self) -> dict[str, Any]:
        """Return the arguments that a checkpoint records even if the config left them out."""
        return {}

    def grid_of(self, image_size: int | Sequence[int]) -> tuple[int, int]:
        """Return the (rows, columns) of patches in an image.

        Args:
            image_size: A side or (height, width), in pixels.

        Raises:
            InputError: If it is not a multiple of the patch size.
        """
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        if height % self.patch_size or width % self.patch_size:
            raise InputError(
                f'An image of {height} x {width} does not divide into patches of '
                f'{self.patch_size}. Choose an image size that is a multiple of {self.patch_size}.'
            )
        return height // self.patch_size, width // self.patch_size

    def forward(
        self,
        images: Tensor,
        token_ids: Tensor | None = None,
        token_mask: Tensor | None = None,
        *,
        patch_mask: Tensor | None = None,
        visible: Tensor | None = None,
        text_rows: Tensor | None = None,
        read_patches: bool = True,
        image_index: Tensor | None = None,
        type_shift: Tensor | None = None,
    ) -> Encoding:
        """Encode image-text pairs, or images alone, by running both stems and then `fuse`.

        Args:
            images: `(B, 3, H, W)`, normalised RGB.
            token_ids: `(B, T)`, or None to encode the images alone.
            token_mask: `(B, T)`, false on padding.
            patch_mask: As for `image_stem`.
            visible: As for `image_stem`.
            text_rows: The `output_rows` of `fuse`.
            read_patches: As for `fuse`.
            image_index: For each text, the index of its image. The numbers of texts and images may
                then differ. Default: text i goes with image i.
            type_shift: As for `image_stem`.
        """
        image = self.image_stem(images, patch_mask, visible, type_shift)
        if image_index is not None:
            image = image.select(image_index)
        text = None if token_ids is None else self.text_stem(token_ids, token_mask)
        return self.fuse(image, text, text_rows, read_patches)

    def encode_text(self, token_ids: Tensor, token_mask: Tensor | None = None) -> Tensor:
        """Encode texts `(B, T)` without an image, and return their hidden states `(B, T, D)`."""
        return self.fuse(None, self.text_stem(token_ids, token_mask)).text
