"""A backbone that is not from the paper: SigLIP's image and text towers under a small fusion."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.checkpoints.converters.siglip import resolve_tower_sizes
from vlc_mm.errors import InputError, require_at_least
from vlc_mm.models.backbones.siglip_fusion import SigLIPFusion
from vlc_mm.models.backbones.staged import (
    Encoding,
    ImageTokens,
    StagedBackbone,
    TextTokens,
    encode_jointly,
)
from vlc_mm.ops.patches import gather_rows, resize_positions
from vlc_mm.text import SigLIPTokenizer

# SigLIP was trained on texts that were padded with this token to their full length, unmasked.
_END_ID = 1


def _build_towers(sizes: dict[str, dict[str, Any]]) -> Any:
    """Build transformers' `SiglipModel`, with random weights."""
    from transformers import SiglipConfig, SiglipModel  # Importing them takes seconds.

    # transformers' own default ids lie outside the vocabulary, of which it then warns.
    text = dict(sizes['text_config'], bos_token_id=None, eos_token_id=_END_ID)
    towers = SiglipModel(SiglipConfig(text_config=text, vision_config=sizes['vision_config']))
    # MMEngine calls this on every child, and the constructor has just done it.
    towers.init_weights = _skip_init
    # The stems leave these out, and DDP expects a gradient for every trainable parameter.
    for unused in (towers.logit_scale, towers.logit_bias, towers.vision_model.head.probe):
        unused.requires_grad_(False)
    return towers


def _skip_init() -> None:
    """Do nothing. Unlike a lambda, this can be pickled with the model."""


def _run_layers(layers: Sequence[nn.Module], states: Tensor) -> list[Tensor]:
    """Run a tower's layers with no attention mask, and return each layer's output."""
    outputs = []
    for layer in layers:
        result = layer(states, None)
        states = result[0] if isinstance(result, tuple) else result  # transformers 4 gives a tuple.
        outputs.append(states)
    return outputs


@MODELS.register_module()
class SigLIPEncoder(StagedBackbone):
    """SigLIP's image and text encoders (towers), followed by a few small fusion blocks.

    The fusion blocks add a residual to SigLIP's patch and text embeddings. The residual starts at
    zero, so an untrained model gives SigLIP's zero-shot similarity between the text and each patch.
    This backbone is not from the paper.

    It supports grounding, retrieval and VQA, but not pretraining or answer generation. Its accuracy
    has been measured only for grounding, with `google/siglip-base-patch16-224`. Texts are limited
    to 64 tokens. A checkpoint contains both towers, and takes 820 MB.

    Args:
        towers: The sizes in a `SiglipConfig`, as a dict. The default is the sizes of the starting
            checkpoint, or of SigLIP-Base if there is none.
        img_size: The image size in pixels, as a side length or (height, width). SigLIP's position
            embeddings are resized to match.
        frozen: Freeze the towers, which lets `StemCacheHook` cache their output. Training the
            towers is too slow without a GPU.
        depth: The number of fusion blocks. With 0, nothing is added to SigLIP.
        fusion_width: The hidden size of the fusion blocks.
        heads: The number of attention heads in a fusion block.
        mlp_width: The hidden size of the MLP in a fusion block.
        detail_layers: The vision layers, counted from 1, whose hidden states are passed to the
            fusion blocks together with the final patch embeddings. Intermediate layers show object
            outlines better. The default is the layer just past the middle.
        drop_rate: The dropout rate on the output of the towers.
        drop_path_rate: The stochastic depth rate of the last fusion block.
        init_cfg: MMEngine's initialization config, which names SigLIP's checkpoint.
        lora: Also train low-rank adapters in the frozen towers. See `VLCEncoder` for the keys. The
            layers are `q_proj`, `k_proj`, `v_proj`, `out_proj`, `fc1` and `fc2`. `StemCacheHook`
            caches nothing if the vision tower has adapters.
    """

    has_deep_stems = True
    takes_padding = False
    tokenizer_class = SigLIPTokenizer

    def __init__(
        self,
        towers: dict | None = None,
        img_size: int | Sequence[int] = 224,
        frozen: bool = True,
        depth: int = 3,
        fusion_width: int = 96,
        heads: int = 2,
        mlp_width: int = 192,
        detail_layers: Sequence[int] | None = None,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        init_cfg: dict | list[dict] | None = None,
        lora: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.tower_sizes = resolve_tower_sizes(towers)
        text, vision = self.tower_sizes['text_config'], self.tower_sizes['vision_config']
        self.width, self.patch_size = vision['hidden_size'], vision['patch_size']
        vocab_size, max_length = text['vocab_size'], text['max_position_embeddings']
        self.vocab_size, self.max_text_length = vocab_size, max_length
        self.grid = self.grid_of(img_size)
        layers = vision['num_hidden_layers']
        self.detail_layers = [layers // 2 + 1] if detail_layers is None else list(detail_layers)
        if not isinstance(frozen, bool):
            raise InputError(f'frozen is {frozen!r}. Give True or False.')
        if lora is not None and not frozen:
            raise InputError('lora freezes the towers, and frozen is False. Remove one of the two.')
        require_at_least('depth', depth, 0)
        if not all(layer in range(1, layers + 1) for layer in self.detail_layers):
            raise InputError(f'detail_layers is {detail_layers}. Give layers from 1 to {layers}.')
        self.frozen, self.heads = frozen, heads
        self.towers = _build_towers(self.tower_sizes)
        if frozen:
            self.towers.requires_grad_(False)
        self.fusion = None
        if depth:
            sizes = dict(width=fusion_width, depth=depth, heads=heads, mlp_width=mlp_width)
            num_layers = 1 + len(self.detail_layers)
            self.fusion = SigLIPFusion(
                self.width, num_layers, vocab_size, max_length, sizes, drop_rate, drop_path_rate
            )
        else:
            self.detail_layers = []
        self._add_lora(lora, [], [self.towers.vision_model.encoder, self.towers.text_model.encoder])

    def encoder_settings(self) -> dict[str, Any]:
        """Return the settings that change the output without changing any parameter's shape."""
        fusion = {'heads': self.heads, 'detail_layers': self.detail_layers} if self.fusion else {}
        return {'towers': self.tower_sizes, **fusion}

    def stem_settings(self) -> dict[str, Any]:
        """Return the settings that affect the output of the stems, for use in a cache key."""
        return {'towers': self.tower_sizes, 'detail_layers': self.detail_layers}

    def resolved_arguments(self) -> dict[str, Any]:
        """Return the arguments that a checkpoint records even if the config left them out."""
        return {'towers': self.tower_sizes}

    def frozen_image_stem(self) -> nn.Module | None:
        """Return the vision tower, if it is frozen and has no adapters."""
        return self._if_frozen(self.towers.vision_model)

    def frozen_text_stem(self) -> nn.Module | None:
        """Return the text tower, if it is frozen and has no adapters."""
        return self._if_frozen(self.towers.text_model)

    def _if_frozen(self, tower: nn.Module) -> nn.Module | None:
        has_adapters = any('.lora_' in name for name, _ in tower.named_parameters())
        return tower if self.frozen and not has_adapters else None

    def _pool_each_patch(self, states: Tensor) -> Tensor:
        """Apply SigLIP's attention pooling to each patch alone, to put it in the joint space.

        Attention over one patch returns that patch's value, so no queries or keys are needed.
        """
        head = self.towers.vision_model.head
        weight, bias = head.attention.in_proj_weight, head.attention.in_proj_bias
        values = F.linear(states, weight[-self.width :], bias[-self.width :])
        pooled = head.attention.out_proj(values)
        return pooled + head.mlp(head.layernorm(pooled))

    def _run_image_tower(self, images: Tensor, grid: tuple[int, int]) -> list[Tensor]:
        """Return the output of each layer, with the positions resized to fit the images."""
        vision = self.towers.vision_model
        side = self.tower_sizes['vision_config']['image_size'] // self.patch_size
        table = vision.embeddings.position_embedding.weight.unflatten(0, (side, side))
        patches = vision.embeddings.patch_embedding(images).flatten(2).mT
        embedded = patches + resize_positions(table, grid).flatten(0, 1)
        return _run_layers(vision.encoder.layers, embedded)

    def embed_images(self, images: Tensor, with_patches: bool) -> tuple[Tensor, Tensor | None]:
        """Embed images in SigLIP's joint space, with one pass of the image tower.

        Returns:
            Each whole image `(B, D)`, and with `with_patches` each patch `(B, rows, columns, D)`.
            Neither is normalized.
        """
        vision, grid = self.towers.vision_model, self.grid_of(images.shape[-2:])
        states = vision.post_layernorm(self._run_image_tower(images, grid)[-1])
        if not with_patches:
            return vision.head(states), None
        dtype = vision.embeddings.position_embedding.weight.dtype
        return vision.head(states), self._pool_each_patch(states).to(dtype).unflatten(1, grid)

    def _encode_patches(self, images: Tensor, grid: tuple[int, int]) -> Tensor:
        """Concatenate each patch's joint-space embedding and its states in `detail_layers`."""
        vision, outputs = self.towers.vision_model, self._run_image_tower(images, grid)
        vectors = self._pool_each_patch(vision.post_layernorm(outputs[-1]))
        parts = [vectors, *(outputs[layer - 1] for layer in self.detail_layers)]
        dtype = vision.embeddings.position_embedding.weight.dtype
        return torch.cat([part.to(dtype) for part in parts], dim=-1)

    def text_stem(self, token_ids: Tensor, token_mask: Tensor | None = None) -> TextTokens:
        """Return SigLIP's embedding of the whole text, followed by an embedding of each token.

        The whole text's embedding takes the position of [CLS]. SigLIP has no [CLS] token, so the
        first id in `token_ids` is only a placeholder.
        """
        tower, length = self.towers.text_model, token_ids.shape[1]
        if length > self.max_text_length:
            raise InputError(f'The text has {length} tokens. Shorten it to {self.max_text_length}.')
        mask = None if token_mask is None else token_mask.bool()
        ids = token_ids if mask is None else token_ids.masked_fill(~mask, _END_ID)
        padded = F.pad(ids, (0, self.max_text_length), value=_END_ID)
        embedded = tower.embeddings(padded[:, 1 : self.max_text_length + 1])
        states = _run_layers(tower.encoder.layers, embedded)[-1]
        # SigLIP reads a text's embedding at the last position, which here becomes the first.
        rows = torch.arange(length, device=ids.device) + self.max_text_length - 1
        states = states.index_select(1, rows % self.max_text_length)
        return TextTokens(tower.head(tower.final_layer_norm(states)).to(embedded.dtype), mask, ids)

    def fuse(
        self,
        image: ImageTokens | None,
        text: TextTokens | None = None,
        output_rows: Tensor | None = None,
        read_patches: bool = True,
    ) -> Encoding:
        """Normalise SigLIP's embeddings, and add the fusion's residual. See `StagedBackbone`."""
        unit_image = None
        if image is not None:
            vectors = F.normalize(image.states[..., : self.width], dim=-1)
            unit_image = ImageTokens(vectors, None, image.grid)
        unit_text = None if text is None else TextTokens(F.normalize(text.states, dim=-1), None)
        base = encode_jointly(_select_rows, unit_image, unit_text, output_rows, read_patches)
        if self.fusion is None:
            return base
        delta = self.fusion(image, text, output_rows, read_patches)
        return replace(base, text=base.text + delta.text, patches=base.patches + delta.patches)

    def get_layer_depth(self, param_name: str, prefix: str = '') -> tuple[int, int]:
        """Return a parameter's layer and the number of layers, for layer-wise learning rate decay.

        There are two layers. The towers are layer 0, and everything else is layer 1.
        """
        return (0 if param_name.startswith(f'{prefix}towers.') else 1), 2


def _select_rows(sequence: Tensor, key_mask: Tensor | None, rows: Tensor | None) -> Tensor:
    """Stand in for the blocks of `encode_jointly`, and change no hidden state."""
    return sequence if rows is None else gather_rows(sequence, rows)
