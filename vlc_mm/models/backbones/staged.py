"""The interface of every backbone: a stem for images, a stem for texts, and their fusion.

A stem sees one modality, so its output serves every pair that the image or text takes part in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from mmengine.model import BaseModule
from torch import Tensor, nn

from vlc_mm.checkpoints import CheckpointLoadingMixin
from vlc_mm.errors import InputError

_Tokens = TypeVar('_Tokens', bound='StemOutput')


@dataclass(frozen=True)
class StemOutput:
    """Hidden states `(B, L, C)`, and a `mask` `(B, L)` that is false on padding, or None."""

    states: Tensor
    mask: Tensor | None

    def __len__(self) -> int:
        return len(self.states)

    def select(self: _Tokens, index: Tensor) -> _Tokens:
        """The batch rows `index`, which may repeat."""
        mask = None if self.mask is None else self.mask[index]
        return replace(self, states=self.states.index_select(0, index), mask=mask)


@dataclass(frozen=True)
class TextTokens(StemOutput):
    """The text stem's output. The first token, [CLS], stands for the whole text.

    Attributes:
        ids: The token ids `(B, T)`, for a fusion that has word vectors of its own.
    """

    ids: Tensor | None = None

    def select(self, index: Tensor) -> 'TextTokens':
        """The batch rows `index`, which may repeat."""
        return replace(super().select(index), ids=None if self.ids is None else self.ids[index])


@dataclass(frozen=True)
class ImageTokens(StemOutput):
    """The image stem's output: any class token, then the patches. `grid` is (rows, columns)."""

    grid: tuple[int, int]


# Normalised RGB pixels `(B, 3, H, W)`, or what the image stem has already made of them.
Images = Tensor | ImageTokens


@dataclass(frozen=True)
class Encoding:
    """The last layer's states.

    Attributes:
        text: `(B, T, D)`, [CLS] first; or the rows that were asked for.
        patches: `(B, P, D)` in row-major order; or the visible patches, in the order given.
        class_token: `(B, 1, D)`, or `(B, 0, D)` with the paper's embeddings.
        grid: (rows, columns) of the whole image.
    """

    text: Tensor
    patches: Tensor
    class_token: Tensor
    grid: tuple[int, int]


def _mask_or_ones(tokens: StemOutput) -> Tensor:
    if tokens.mask is None:
        return tokens.states.new_ones(tokens.states.shape[:2], dtype=torch.bool)
    return tokens.mask.bool()


def merged_attention(
    blocks: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
    image: ImageTokens | None,
    text: TextTokens | None,
    output_rows: Tensor | None,
    read_patches: bool,
    class_tokens: int = 0,
) -> Encoding:
    """Run `blocks(sequence, key_mask, rows)` on the text followed by the image, and split them."""
    parts = [part for part in (text, image) if part is not None]
    sequence = torch.cat([part.states for part in parts], dim=1)
    key_mask = None
    if any(part.mask is not None for part in parts):
        key_mask = torch.cat([_mask_or_ones(part) for part in parts], dim=1)

    text_length, rows = 0 if text is None else text.states.shape[1], None
    if output_rows is not None or not read_patches:
        end = sequence.shape[1] if read_patches else text_length
        # Not len(), which would fix the batch size of an exported graph.
        every = torch.arange(end, device=sequence.device).expand(sequence.shape[0], -1)
        output_rows = every[:, :text_length] if output_rows is None else output_rows
        rows = torch.cat([output_rows, every[:, text_length:]], dim=1)
        text_length = output_rows.shape[1]

    states, first_patch = blocks(sequence, key_mask, rows), text_length + class_tokens
    return Encoding(
        text=states[:, :text_length],
        patches=states[:, first_patch:],
        class_token=states[:, text_length:first_patch],
        grid=(0, 0) if image is None else image.grid,
    )


class StagedBackbone(CheckpointLoadingMixin, BaseModule):
    """What a task may ask of its backbone.

    Attributes:
        width: The size of the hidden states that `fuse` returns.
        grid: The (rows, columns) of patches at the configured image size.
        has_deep_stems: Whether the stems are more than embeddings, and so worth computing once.
        takes_padding: Whether the images of a batch may differ in size.
        tokenizer_class: The kind of tokenizer whose ids `text_stem` reads.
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

    def image_stem(
        self,
        images: Tensor,
        patch_mask: Tensor | None = None,
        visible: Tensor | None = None,
        type_shift: Tensor | None = None,
    ) -> ImageTokens:
        """Compute all that does not depend on a text.

        Args:
            images: `(B, 3, H, W)`, normalised RGB.
            patch_mask: `(B, rows, columns)` or `(B, P)`, false on padded patches.
            visible: `(B, V)` indices of the patches to encode. The others cost nothing.
            type_shift: `(B, D)`, added to each image's modality type.
        """
        raise NotImplementedError

    def text_stem(self, token_ids: Tensor, token_mask: Tensor | None = None) -> TextTokens:
        """Compute all that does not depend on an image. Both are `(B, T)`; padding is false."""
        raise NotImplementedError

    def fuse(
        self,
        image: ImageTokens | None,
        text: TextTokens | None = None,
        output_rows: Tensor | None = None,
        read_patches: bool = True,
    ) -> Encoding:
        """Encode row i of `image` together with row i of `text`. Either may be None.

        Args:
            output_rows: `(B, R)` indices of the text tokens whose states are needed. Default: all.
            read_patches: Whether the states of the patches are needed.
        """
        raise NotImplementedError

    def frozen_image_stem(self) -> nn.Module | None:
        """The image stem's weights if training leaves all of them unchanged, or else None."""
        return None

    def frozen_text_stem(self) -> nn.Module | None:
        """The text stem's weights if training leaves all of them unchanged, or else None."""
        return None

    def stem_settings(self) -> dict[str, Any]:
        """What the stems' output depends on, beside their weights and their input."""
        return self.encoder_settings()

    def resolved_arguments(self) -> dict[str, Any]:
        """The arguments that a checkpoint records even where the config left them out."""
        return {}

    def grid_of(self, image_size: int | Sequence[int]) -> tuple[int, int]:
        """The (rows, columns) of patches in an image of a side or (height, width) in pixels."""
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        if height % self.patch_size or width % self.patch_size:
            raise InputError(
                f'An image of {height} x {width} does not divide into patches of '
                f'{self.patch_size}. Choose an image size that is a multiple of {self.patch_size}.'
            )
        return height // self.patch_size, width // self.patch_size

    def require_whole_images(self, *options: Tensor | None) -> None:
        """Refuse the `options` of `image_stem`, for a backbone that supports none of them."""
        if any(option is not None for option in options):
            raise InputError(
                f'A {type(self).__name__} does not support padded or hidden patches, nor a second '
                'image type. Use a VLCEncoder.'
            )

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
        """Encode image-text pairs, or images alone, with the arguments of the three stages.

        Args:
            text_rows: The `output_rows` of `fuse`.
            image_index: For each text, the image that it is paired with. Default: its own row's.
        """
        image = self.image_stem(images, patch_mask, visible, type_shift)
        if image_index is not None:
            image = image.select(image_index)
        text = None if token_ids is None else self.text_stem(token_ids, token_mask)
        return self.fuse(image, text, text_rows, read_patches)

    def encode_text(self, token_ids: Tensor, token_mask: Tensor | None = None) -> Tensor:
        """The states `(B, T, D)` of texts alone."""
        return self.fuse(None, self.text_stem(token_ids, token_mask)).text
