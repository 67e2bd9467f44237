"""A backbone for small data sets, not from the paper: a frozen MAE or ViT under a small fusion."""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.errors import InputError, require_at_least
from vlc_mm.models.backbones.embeddings import PatchEmbedding, TextEmbedding
from vlc_mm.models.backbones.encoder import WordPieceBackbone, resolve_arch
from vlc_mm.models.backbones.narrow_fusion import NarrowFusion
from vlc_mm.models.backbones.staged import Encoding, ImageTokens, TextTokens
from vlc_mm.models.backbones.transformer import Transformer
from vlc_mm.ops.patches import patchify


@MODELS.register_module()
class FrozenViTEncoder(WordPieceBackbone):
    """A frozen MAE or ViT, followed by a few small trainable blocks that fuse image and text.

    It is meant for small datasets, and is not from the paper.

    Args:
        arch: The size of the ViT, as for `VLCEncoder`.
        img_size: The image size in pixels, as a side length or (height, width).
        patch_size: The side length of a patch in pixels.
        vocab_size: The number of rows in the word embedding table.
        max_text_length: The maximum number of tokens in a text, including [CLS] and [SEP].
        pretrained_words: The name or path of a BERT model, with the ViT's width, that provides the
            frozen text embeddings.
        image_layers: The ViT blocks, counted from 1, whose hidden states are passed to the fusion
            blocks. The hidden states of the last block listed also give the similarity between
            patches, which the fusion blocks use to mix similar patches. The default is the last
            block.
        depth: The number of fusion blocks.
        fusion_width: The hidden size of the fusion blocks.
        heads: The number of attention heads in a fusion block.
        mlp_width: The hidden size of the MLP in a fusion block.
        drop_rate: The dropout rate on the frozen image and text features.
        drop_path_rate: The stochastic depth rate of the last fusion block.
        init_cfg: MMEngine's initialization config, which names the ViT's checkpoint.
        lora: Also train low-rank adapters in the ViT, up to the last of `image_layers`. See
            `VLCEncoder` for the keys. `StemCacheHook` then cannot cache the image features.
    """

    has_deep_stems = True
    takes_padding = False

    def __init__(
        self,
        arch: str | dict = 'base',
        img_size: int | Sequence[int] = 224,
        patch_size: int = 16,
        vocab_size: int = 30522,
        max_text_length: int = 40,
        pretrained_words: str | None = None,
        image_layers: Sequence[int] | None = None,
        depth: int = 3,
        fusion_width: int = 96,
        heads: int = 2,
        mlp_width: int = 192,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        init_cfg: dict | list[dict] | None = None,
        lora: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.arch = resolve_arch(arch)
        stem_width, blocks = self.arch['width'], self.arch['depth']
        self.image_layers = [blocks] if image_layers is None else list(image_layers)
        if not self.image_layers or not set(self.image_layers) <= set(range(1, blocks + 1)):
            raise InputError(f'image_layers is {image_layers}. Give blocks from 1 to {blocks}.')
        require_at_least('depth', depth, 1)
        self.width, self.heads, self.patch_size = fusion_width, heads, patch_size
        self.vocab_size, self.max_text_length = vocab_size, max_text_length
        self.pretrained_words = pretrained_words
        self.grid = self.grid_of(img_size)
        self.text_embed = TextEmbedding(
            vocab_size, max_text_length, stem_width, modality_after_norm=True
        )
        self.patch_embed = PatchEmbedding(self.grid, patch_size, stem_width, 'release')
        self.transformer = Transformer(**self.arch, with_cp=False)
        self.requires_grad_(False)
        sizes = dict(width=fusion_width, depth=depth, heads=heads, mlp_width=mlp_width)
        num_layers = len(self.image_layers)
        self.fusion = NarrowFusion(
            stem_width, num_layers, vocab_size, max_text_length, sizes, drop_rate, drop_path_rate
        )
        self._add_lora(lora, [], list(self.transformer.blocks)[: max(self.image_layers)])

    def encoder_settings(self) -> dict[str, Any]:
        """Return the settings that change the output without changing any parameter's shape."""
        return {'arch': self.arch, 'image_layers': self.image_layers, 'heads': self.heads}

    def stem_settings(self) -> dict[str, Any]:
        """Return the settings that affect the image stem's output, for use in a cache key."""
        eps = float(self.transformer.norm_eps)
        return {'arch': self.arch, 'image_layers': self.image_layers, 'eps': eps}

    def frozen_image_stem(self) -> nn.Module | None:
        """Return the patch embedding and the ViT's blocks, unless they have adapters."""
        return None if self.has_lora else nn.ModuleList([self.patch_embed, self.transformer])

    def _encode_patches(self, images: Tensor, grid: tuple[int, int]) -> Tensor:
        """Run the ViT, and concatenate each patch's hidden states from `image_layers`."""
        states = [self.patch_embed(patchify(images, self.patch_size), None)]
        for block in range(max(self.image_layers)):
            states.append(self.transformer.run_blocks(states[-1], None, slice(block, block + 1)))
        without_class_token = [states[layer][:, 1:] for layer in self.image_layers]
        return torch.cat(without_class_token, dim=-1)

    def text_stem(self, token_ids: Tensor, token_mask: Tensor | None = None) -> TextTokens:
        """Embed the tokens. The text skips the ViT's blocks, which were not trained on text."""
        mask = None if token_mask is None else token_mask.bool()
        return TextTokens(self.text_embed(token_ids), mask, token_ids)

    def fuse(
        self,
        image: ImageTokens | None,
        text: TextTokens | None = None,
        output_rows: Tensor | None = None,
        read_patches: bool = True,
    ) -> Encoding:
        """Run the fusion blocks. See `StagedBackbone`."""
        return self.fusion(image, text, output_rows, read_patches)

    def get_layer_depth(self, param_name: str, prefix: str = '') -> tuple[int, int]:
        """Return layer index 1 and a count of 2 layers, so that layer-wise decay has no effect."""
        return 1, 2
