"""The paper's backbone: one transformer over an image and a text (section 3.3)."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.errors import InputError
from vlc_mm.models.backbones.embeddings import PatchEmbedding, TextEmbedding
from vlc_mm.models.backbones.staged import (
    Encoding,
    ImageTokens,
    StagedBackbone,
    TextTokens,
    align_text,
    encode_jointly,
)
from vlc_mm.models.backbones.transformer import Transformer
from vlc_mm.ops.patches import patchify
from vlc_mm.text import WordPieceTokenizer

ARCHITECTURES = {
    'tiny': dict(width=64, depth=4, heads=2, mlp_width=128),
    'base': dict(width=768, depth=12, heads=12, mlp_width=3072),
    'large': dict(width=1024, depth=24, heads=16, mlp_width=4096),
}


def resolve_arch(arch: str | dict) -> dict[str, int]:
    """Return the `width`, `depth`, `heads` and `mlp_width` of a named architecture or a dict.

    Raises:
        InputError: If the name is unknown, or the dict has other keys.
    """
    sizes = ARCHITECTURES.get(arch, {}) if isinstance(arch, str) else dict(arch)
    if set(sizes) != set(ARCHITECTURES['base']):
        raise InputError(
            f'arch is {arch!r}. Use one of {list(ARCHITECTURES)}, or a dict with the keys '
            f'{list(ARCHITECTURES["base"])}.'
        )
    return sizes


def _check_block_count(name: str, value: Any, minimum: int, depth: int) -> None:
    if type(value) is not int or not minimum <= value <= depth:
        raise InputError(
            f'{name} is {value!r}, and the encoder has {depth} blocks. Give a whole number from '
            f'{minimum} to {depth}.'
        )


class WordPieceBackbone(StagedBackbone):
    """A backbone that reads BERT's tokens, and whose text embeddings can start from BERT's."""

    tokenizer_class = WordPieceTokenizer
    pretrained_words: str | None

    def init_weights(self) -> None:
        """Load the embeddings of `pretrained_words`, if it is set, and then apply `init_cfg`."""
        if self.pretrained_words and not self._is_init:
            self.text_embed.load_bert(self.pretrained_words)
        super().init_weights()


@MODELS.register_module()
class VLCEncoder(WordPieceBackbone):
    """The paper's backbone: one transformer that attends over text tokens and image patches.

    With late fusion (`fusion_depth`), the lower blocks process the image and the text separately,
    with shared weights. These blocks are called the stems. The image stem then runs once per image,
    however many texts are paired with it. The exceptions are grounding with `zoom` and batches of
    padded images, where it runs once per text.

    A LoRA checkpoint loads unchanged into a model with the same `lora`, and is merged into a model
    without `lora`. To train with other LoRA settings, first merge the adapters with
    `vlc-mm convert`. A task's `backbone` can also be MMPretrain's wrapper,
    `dict(type='LoRAModel', module=BACKBONE, ...)`. In that case, backbone settings are not inferred
    from the checkpoint.

    Args:
        arch: 'tiny', 'base', 'large', or a dict of `width`, `depth`, `heads` and `mlp_width`.
        img_size: The image size in pixels, as a side length or (height, width). Other input sizes
            also work, because the position embeddings are resized.
        patch_size: The side length of a patch in pixels.
        vocab_size: The number of rows in the word embedding table.
        max_text_length: The maximum number of tokens in a text, including [CLS] and [SEP].
        embedding: How inputs are embedded. 'paper' follows equations 1 and 2. 'release' follows the
            authors' code, which keeps MAE's class token, applies no LayerNorm to the patch
            embeddings, and adds the text's modality embedding after the text's LayerNorm. 'vilt' is
            like 'release', but resizes the position embeddings to the unpadded part of each image.
        drop_path_rate: The stochastic depth rate of the last block.
        with_cp: Use gradient checkpointing, to save memory.
        init_cfg: MMEngine's initialization config, such as a checkpoint to start from.
        text_drop_rate: The dropout rate on the text embeddings.
        fusion_depth: The number of final blocks that see the image and the text together. If a
            config omits it, the starting checkpoint's value is used. If neither gives a value, all
            blocks see the image and the text together, as in the paper.
        frozen_stages: -1 freezes nothing, 0 freezes the patch embedding, and N also freezes the
            first N blocks. The text embeddings still train.
        pretrained_words: The name or path of a BERT model, with this width and vocabulary, that
            initializes the text embeddings. Text embeddings in a checkpoint take precedence.
        skip_text_stem: Send the text embeddings straight to the first block that sees both the
            image and the text. Use this with frozen blocks from MAE, which were not trained on
            text.
        lora: Freeze the encoder, and train low-rank adapters in the blocks above `frozen_stages`.
            It is a dict with the optional keys `rank` (8), `alpha` (equal to `rank`), `drop_rate`
            (0), `targets` and `trainable`. `targets` selects among the layers `qkv`, `proj`, `fc1`
            and `fc2` by name suffix or regular expression, and defaults to all of them. An entry of
            `targets` can have its own settings, as in `dict(type='qkv', rank=16)`. `trainable`
            selects modules to train in full. It defaults to `['text_embed']` if the starting
            checkpoint has no text embeddings, as with MAE.
    """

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
        fusion_depth: int | None = None,
        frozen_stages: int = -1,
        pretrained_words: str | None = None,
        skip_text_stem: bool = False,
        lora: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if embedding not in ('paper', 'release', 'vilt'):
            raise InputError(f"embedding is {embedding!r}. Use 'paper', 'release' or 'vilt'.")
        self.arch = resolve_arch(arch)
        self.width, depth = self.arch['width'], self.arch['depth']
        self.fusion_depth = depth if fusion_depth is None else fusion_depth
        _check_block_count('fusion_depth', self.fusion_depth, 1, depth)
        _check_block_count('frozen_stages', frozen_stages, -1, depth)
        self.frozen_stages = frozen_stages
        self.stem_depth = depth - self.fusion_depth
        self.has_deep_stems = self.stem_depth > 0
        if skip_text_stem and not self.has_deep_stems:
            raise InputError(
                'skip_text_stem is set, but every block is fused, so there is no stem to skip. '
                f'Set fusion_depth below {depth}, or remove skip_text_stem.'
            )
        self.skip_text_stem = skip_text_stem
        self.pretrained_words = pretrained_words
        self.takes_padding = embedding == 'vilt'
        self.patch_size = patch_size
        self.vocab_size = vocab_size
        self.max_text_length = max_text_length
        self.embedding = embedding
        self._class_tokens = 0 if embedding == 'paper' else 1
        self.grid = self.grid_of(img_size)
        self.text_embed = TextEmbedding(
            vocab_size, max_text_length, self.width, embedding != 'paper', text_drop_rate
        )
        self.patch_embed = PatchEmbedding(self.grid, patch_size, self.width, embedding)
        self.transformer = Transformer(**self.arch, drop_path_rate=drop_path_rate, with_cp=with_cp)
        for part in self._frozen_parts():
            part.requires_grad_(False)
        self._add_lora(lora, [self], list(self.transformer.blocks)[max(frozen_stages, 0) :])

    def _frozen_parts(self) -> list[nn.Module]:
        parts = [self.patch_embed, *self.transformer.blocks][: self.frozen_stages + 1]
        if self.frozen_stages == self.arch['depth']:
            parts.append(self.transformer.norm)
        return parts

    def train(self, mode: bool = True) -> 'VLCEncoder':
        """Set the training mode. Frozen blocks stay in eval mode, without stochastic depth."""
        super().train(mode)
        for part in self._frozen_parts():
            part.eval()
        return self

    def _late_fusion_settings(self) -> dict[str, Any]:
        settings = {'fusion_depth': self.fusion_depth, 'skip_text_stem': self.skip_text_stem}
        return settings if self.has_deep_stems else {}

    def encoder_settings(self) -> dict[str, Any]:
        """Return the settings that change the output without changing any parameter's shape."""
        return {'arch': self.arch, 'embedding': self.embedding, **self._late_fusion_settings()}

    def stem_settings(self) -> dict[str, Any]:
        """Return the settings that affect the image stem's output, for use in a cache key."""
        eps = float(self.transformer.norm_eps)
        return dict(arch=self.arch, embedding=self.embedding, depth=self.stem_depth, eps=eps)

    def resolved_arguments(self) -> dict[str, Any]:
        """Return the arguments that a checkpoint records even if the config left them out."""
        arguments = {'embedding': self.embedding, 'patch_size': self.patch_size}
        return arguments | self._late_fusion_settings()

    def frozen_image_stem(self) -> nn.Module | None:
        """Return the patch embedding and the stem's blocks.

        The result is None if the stem has no blocks, or if any of them is not frozen.
        """
        if not 0 < self.stem_depth <= self.frozen_stages:
            return None
        return nn.ModuleList(self._frozen_parts()[: self.stem_depth + 1])

    def image_stem(
        self,
        images: Tensor,
        patch_mask: Tensor | None = None,
        visible: Tensor | None = None,
        type_shift: Tensor | None = None,
    ) -> ImageTokens:
        """Embed the patches and run the blocks below the fusion. See `StagedBackbone`."""
        grid = self.grid_of(images.shape[-2:])
        patches = patchify(images, self.patch_size)
        states = self.patch_embed(patches, visible, patch_mask, type_shift)
        mask = None
        if patch_mask is not None:
            mask = patch_mask.flatten(1)
            mask = mask if visible is None else mask.gather(1, visible)
            mask = F.pad(mask.bool(), (self._class_tokens, 0), value=True)
        states = self.transformer.run_blocks(states, mask, slice(self.stem_depth))
        return ImageTokens(states, mask, grid)

    def text_stem(self, token_ids: Tensor, token_mask: Tensor | None = None) -> TextTokens:
        """Embed the tokens and run the blocks below the fusion. See `StagedBackbone`."""
        mask = None if token_mask is None else token_mask.bool()
        blocks = slice(0 if self.skip_text_stem else self.stem_depth)
        states = self.text_embed(token_ids)
        if blocks.stop and mask is not None and states.is_cuda:
            aligned = align_text(TextTokens(states, mask))
            states = self.transformer.run_blocks(aligned.states, aligned.mask, blocks)
            return TextTokens(states[:, : mask.shape[1]], mask)
        return TextTokens(self.transformer.run_blocks(states, mask, blocks), mask)

    def fuse(
        self,
        image: ImageTokens | None,
        text: TextTokens | None = None,
        output_rows: Tensor | None = None,
        read_patches: bool = True,
    ) -> Encoding:
        """Run the last `fusion_depth` blocks and the final LayerNorm. See `StagedBackbone`."""
        blocks = partial(self.transformer, first_block=self.stem_depth)
        return encode_jointly(blocks, image, text, output_rows, read_patches, self._class_tokens)

    def get_layer_depth(self, param_name: str, prefix: str = '') -> tuple[int, int]:
        """Return a parameter's layer and the number of layers, for layer-wise learning rate decay.

        The embeddings are layer 0, each block is a layer, and everything else is the last one.

        Args:
            param_name: The parameter's name in the whole model.
            prefix: The backbone's name in that model, such as 'backbone.'.
        """
        num_layers = self.arch['depth'] + 2
        if param_name.startswith((f'{prefix}text_embed.', f'{prefix}patch_embed.')):
            return 0, num_layers
        block = re.match(rf'{re.escape(prefix)}transformer\.blocks\.(\d+)\.', param_name)
        return (int(block[1]) + 1 if block else num_layers - 1), num_layers


def require_vlc_encoder(backbone: StagedBackbone, purpose: str) -> VLCEncoder:
    """Return `backbone` if it is a `VLCEncoder`, for tasks that only it supports.

    Args:
        backbone: The task's backbone.
        purpose: The task's name, as it should start the error message.

    Raises:
        InputError: If it is another backbone.
    """
    if not isinstance(backbone, VLCEncoder):
        raise InputError(
            f'{purpose} does not support a {type(backbone).__name__}. Set model.backbone to a '
            'VLCEncoder.'
        )
    return backbone
