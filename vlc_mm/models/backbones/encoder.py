"""The multi-modal encoder (section 3.3)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor

from vlc_mm.checkpoints import FitsCheckpoints
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.embeddings import PatchEmbedding, TextEmbedding
from vlc_mm.models.backbones.transformer import Transformer
from vlc_mm.ops.patches import patchify

ARCHITECTURES = {
    'tiny': dict(width=64, depth=4, heads=2, mlp_width=128),
    'base': dict(width=768, depth=12, heads=12, mlp_width=3072),
    'large': dict(width=1024, depth=24, heads=16, mlp_width=4096),
}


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


def sizes_of(arch: str | dict) -> dict[str, int]:
    sizes = ARCHITECTURES.get(arch, {}) if isinstance(arch, str) else dict(arch)
    if set(sizes) != set(ARCHITECTURES['base']):
        raise InputError(
            f'arch is {arch!r}. Use one of {[*ARCHITECTURES]}, or a dict with the keys '
            f'{[*ARCHITECTURES["base"]]}.'
        )
    return sizes


@MODELS.register_module()
class VLCEncoder(FitsCheckpoints, BaseModule):
    """One transformer over tokens and patches, with merged attention.

    Args:
        arch: 'tiny', 'base', 'large', or a dict of `width`, `depth`, `heads` and `mlp_width`.
        img_size: A side or (height, width). Other sizes work too: the position table is resized.
        patch_size: The side of a patch in pixels.
        vocab_size: Rows of the word table.
        max_text_length: The most tokens in a text, [CLS] and [SEP] included.
        embedding: 'paper' for equations 1 and 2. 'release' for the authors' code, which keeps
            MAE's class token, leaves patches unnormalised and adds the text's type after its norm.
            'vilt' is like 'release', and stretches the position table over each unpadded image.
        drop_path_rate: The last block's rate of stochastic depth.
        with_cp: Recompute activations in the backward pass, to save memory.
        text_drop_rate: Dropout on the text embeddings.
    """

    checkpoint_prefix = 'backbone.'

    def __init__(
        self,
        arch: str | dict = 'base',
        img_size: int | Sequence[int] = 384,
        patch_size: int = 16,
        vocab_size: int = 30522,
        max_text_length: int = 40,
        embedding: str = 'paper',
        drop_path_rate: float = 0.0,
        with_cp: bool = False,
        init_cfg: dict | list[dict] | None = None,
        text_drop_rate: float = 0.0,
    ) -> None:
        super().__init__(init_cfg)
        if embedding not in ('paper', 'release', 'vilt'):
            raise InputError(f"embedding is {embedding!r}. Use 'paper', 'release' or 'vilt'.")
        self.arch = sizes_of(arch)
        self.width = self.arch['width']
        self.patch_size = patch_size
        self.vocab_size = vocab_size
        self.max_text_length = max_text_length
        self.embedding = embedding
        self.grid = self.grid_of((img_size, img_size) if isinstance(img_size, int) else img_size)
        released = embedding != 'paper'
        self.text_embed = TextEmbedding(
            vocab_size, max_text_length, self.width, released, text_drop_rate
        )
        self.patch_embed = PatchEmbedding(self.grid, patch_size, self.width, embedding)
        self.transformer = Transformer(**self.arch, drop_path_rate=drop_path_rate, with_cp=with_cp)

    def encoder_settings(self) -> dict[str, Any]:
        return {'arch': self.arch, 'embedding': self.embedding}

    def grid_of(self, image_size: Sequence[int]) -> tuple[int, int]:
        height, width = image_size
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
        """Encode image-text pairs, or images alone.

        Args:
            images: `(B, 3, H, W)`, normalised RGB.
            token_ids: `(B, T)`.
            token_mask: `(B, T)`, false on padding.
            patch_mask: `(B, rows, columns)` or `(B, P)`, false on padded patches.
            visible: `(B, V)` indices of the patches to encode. The others cost nothing.
            text_rows: `(B, R)` indices of the tokens whose states are needed. Default: all.
            read_patches: Whether the states of the patches are needed.
            image_index: For each text, the image that it is paired with. Default: its own row's.
            type_shift: `(B, D)`, added to each image's modality type.
        """
        grid = self.grid_of(images.shape[-2:])
        vision = self.patch_embed(
            patchify(images, self.patch_size), visible, patch_mask, type_shift
        )
        real = None if patch_mask is None else patch_mask.flatten(1)
        if real is not None and visible is not None:
            real = real.gather(1, visible)
        if image_index is not None:
            vision = vision.index_select(0, image_index)
            real = None if real is None else real[image_index]
        text = vision[:, :0] if token_ids is None else self.text_embed(token_ids)
        # Not len(), which would fix the batch size of an exported graph.
        batch, tokens, extra = vision.shape[0], text.shape[1], int(self.embedding != 'paper')

        key_mask = None
        if token_mask is not None or real is not None:
            key_mask = images.new_ones(batch, tokens + vision.shape[1], dtype=torch.bool)
            if token_mask is not None:
                key_mask[:, :tokens] = token_mask
            if real is not None:
                key_mask[:, tokens + extra :] = real

        rows = None
        if text_rows is not None or not read_patches:
            end = tokens + (vision.shape[1] if read_patches else 0)
            every = torch.arange(end, device=images.device).expand(batch, -1)
            text_rows = every[:, :tokens] if text_rows is None else text_rows
            rows, tokens = torch.cat([text_rows, every[:, tokens:]], dim=1), text_rows.shape[1]

        states = self.transformer(torch.cat([text, vision], dim=1), key_mask, rows)
        first_patch = tokens + extra
        return Encoding(
            states[:, :tokens], states[:, first_patch:], states[:, tokens:first_patch], grid
        )

    def encode_text(self, token_ids: Tensor, token_mask: Tensor | None = None) -> Tensor:
        """The states `(B, T, D)` of texts alone."""
        return self.transformer(self.text_embed(token_ids), token_mask, None)

    def get_layer_depth(self, param_name: str, prefix: str = '') -> tuple[int, int]:
        """A parameter's depth and the number of depths, for MMPretrain's layer decay."""
        depths = self.arch['depth'] + 2
        if param_name.startswith((f'{prefix}text_embed.', f'{prefix}patch_embed.')):
            return 0, depths
        block = re.match(rf'{re.escape(prefix)}transformer\.blocks\.(\d+)\.', param_name)
        return (int(block[1]) + 1 if block else depths - 1), depths
