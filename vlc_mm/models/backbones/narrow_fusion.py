"""The trainable part of `FrozenViTEncoder` and `SigLIPEncoder`.

It is a transformer over text tokens and patches, narrow enough that a few thousand boxes can train
it on top of frozen stems.
"""

import math
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.errors import InputError, require_fraction
from vlc_mm.models.backbones.staged import Encoding, ImageTokens, TextTokens, encode_jointly
from vlc_mm.models.backbones.transformer import Transformer
from vlc_mm.ops.attention import merge_heads, split_heads
from vlc_mm.ops.patches import to_feature_map

_FREQUENCIES = 6


def _encode_coordinates(grid: tuple[int, int], like: Tensor) -> Tensor:
    """Return `(P, channels)`: each patch's centre (y, x) in -2..2, then its Fourier features."""
    axes = [(2 * torch.arange(side, device=like.device) + 1) / side - 1 for side in grid]
    centres = torch.stack(torch.meshgrid(*axes, indexing='ij'), dim=-1).flatten(0, 1)
    frequencies = torch.arange(1, _FREQUENCIES + 1, device=like.device) * math.pi / 2
    angles = (centres[..., None] * frequencies).flatten(1)
    return torch.cat([2 * centres, angles.sin() / 2, angles.cos() / 2], dim=-1).to(like.dtype)


def convolve_patches(conv: nn.Conv2d, patches: Tensor, grid: tuple[int, int]) -> Tensor:
    """Apply a convolution over the `grid` of `patches` `(B, P, C)`, and return `(B, P, C_out)`."""
    return conv(to_feature_map(patches, grid)).flatten(2).mT


def build_zero_linear(in_channels: int, out_channels: int) -> nn.Linear:
    """Build a linear layer whose weight and bias start at zero."""
    layer = nn.Linear(in_channels, out_channels)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class _PatchGrouping(nn.Module):
    """Mixes each patch with its neighbours, and with the patches that look like it.

    The stem's features already show where an object ends, which a few thousand boxes could not
    teach to ordinary attention. So the two attention heads here have no queries or keys: their
    logits are the similarity of the stem's features, less a cost for distance.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        # One head reaches across the image, and the other stays near.
        self.log_sharpness = nn.Parameter(torch.tensor([2.5, 2.0]))
        self.log_distance_cost = nn.Parameter(torch.tensor([-1.0, 0.5]))
        self.look_alikes = nn.Linear(width, width)
        self.neighbours = nn.Conv2d(width, width, 5, padding=2, groups=width)

    def forward(self, patches: Tensor, similarity: Tensor, grid: tuple[int, int]) -> Tensor:
        """Compute the residual for `patches` `(B, P, D)`, given the stem's cosines `(B, P, P)`."""
        centres = _encode_coordinates(grid, self.log_sharpness)[:, :2]
        distances = (centres[:, None] - centres).square().sum(dim=-1)
        logits = similarity[:, None] * self.log_sharpness.exp().view(2, 1, 1)
        logits = logits - distances * self.log_distance_cost.exp().view(2, 1, 1)
        normalised = F.layer_norm(patches, patches.shape[-1:])
        attended = logits.softmax(dim=-1) @ split_heads(normalised, 2)
        nearby = convolve_patches(self.neighbours, normalised, grid)
        return self.look_alikes(merge_heads(attended)) + nearby


class NarrowFusion(nn.Module):
    """Projects the stems' features to a small width, and fuses them there.

    Args:
        stem_width: The size of a token's hidden state, and of a patch's in one layer.
        image_layers: The number of layers whose hidden states the image stem concatenates. The last
            of them decides which patches look alike.
        vocab_size: The number of rows in the fusion's own word embedding table.
        max_text_length: The maximum number of tokens in a text.
        arch: The `width`, `depth`, `heads` and `mlp_width` of the blocks.
        drop_rate: The probability of dropout on the stems' output.
        drop_path_rate: The last block's rate of stochastic depth.
    """

    def __init__(
        self,
        stem_width: int,
        image_layers: int,
        vocab_size: int,
        max_text_length: int,
        arch: dict[str, Any],
        drop_rate: float,
        drop_path_rate: float,
    ) -> None:
        super().__init__()
        self.width = width = arch['width']
        self.stem_width = stem_width
        if width % 2:
            raise InputError(f'fusion_width is {width}. Give an even number.')
        self.drop_rate = require_fraction('backbone.drop_rate', drop_rate, closed=True)
        self.patch_input = nn.Linear(image_layers * stem_width, width)
        self.coordinates = nn.Linear(2 + 4 * _FREQUENCIES, width)
        self.sentence_input = nn.Linear(stem_width, width)
        self.token_input = nn.Linear(stem_width, width)
        # The stem's embeddings hardly tell "left" from "right", so the fusion learns its own too.
        self.words = nn.Parameter(torch.randn(vocab_size, width) * 0.02)
        self.word_positions = nn.Parameter(torch.randn(max_text_length, width) * 0.02)
        self.modulation = build_zero_linear(width, 2 * width)
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.transformer = Transformer(**arch, drop_path_rate=drop_path_rate)
        self.groupings = nn.ModuleList(_PatchGrouping(width) for _ in range(arch['depth'] - 1))

    def _normalise(self, states: Tensor) -> Tensor:
        """Standardise each layer's part of the concatenated `states` `(B, L, C)` separately."""
        parts = states.unflatten(-1, (-1, self.stem_width))
        return F.layer_norm(parts, (self.stem_width,)).flatten(-2)

    def _embed_text(self, text: TextTokens) -> TextTokens:
        """Project the tokens. [CLS] also gets the mean of the others, to stand for the text."""
        ids = cast(Tensor, text.ids)
        states = F.dropout(self._normalise(text.states), self.drop_rate, self.training)
        tokens = self.token_input(states[:, 1:]) + F.embedding(ids[:, 1:], self.words)
        tokens = tokens + self.word_positions[: tokens.shape[1]]
        valid = torch.ones_like(tokens[..., :1]) if text.mask is None else text.mask[:, 1:, None]
        mean = (tokens * valid).sum(dim=1) / valid.sum(dim=1)
        sentence = self.sentence_input(states[:, 0]) + mean
        return TextTokens(torch.cat([sentence[:, None], tokens], dim=1), text.mask)

    def _embed_image(self, features: Tensor, image: ImageTokens, text: TextTokens | None) -> Tensor:
        """Project the normalised `features` and add their positions. Subclasses may use `text`."""
        # Neighbouring patches are so alike that a channel must be dropped from all of them.
        channel_mask = F.dropout(torch.ones_like(features[:, :1]), self.drop_rate, self.training)
        patches = self.patch_input(features * channel_mask)
        return patches + self.coordinates(_encode_coordinates(image.grid, image.states))

    def forward(
        self,
        image: ImageTokens | None,
        text: TextTokens | None,
        output_rows: Tensor | None,
        read_patches: bool,
    ) -> Encoding:
        """Fuse the stems' output. See `StagedBackbone.fuse` for the arguments."""
        words = None if text is None else self._embed_text(text)
        similarity, grid = None, (0, 0)
        if image is not None:
            features, grid = self._normalise(image.states), image.grid
            patches = self._embed_image(features, image, text)
            if words is not None:
                # As in FiLM, the text scales and shifts every patch.
                scale, shift = self.modulation(words.states[:, :1]).chunk(2, dim=-1)
                patches = patches * (1 + scale) + shift
            patches = patches + convolve_patches(self.neighbours, patches, grid)
            image = replace(image, states=patches)
            similarity = self._compute_similarity(features)
        num_patches = grid[0] * grid[1]

        def run_blocks(sequence: Tensor, key_mask: Tensor | None, rows: Tensor | None) -> Tensor:
            """Run the transformer, with a grouping of the patches after each block but the last."""
            for index, grouping in enumerate(self.groupings):
                sequence = self.transformer.run_blocks(sequence, key_mask, slice(index, index + 1))
                if similarity is not None:
                    tokens, states = sequence[:, :-num_patches], sequence[:, -num_patches:]
                    states = states + grouping(states, similarity, grid)
                    sequence = torch.cat([tokens, states], dim=1)
            return self.transformer(sequence, key_mask, rows, first_block=len(self.groupings))

        return encode_jointly(run_blocks, image, words, output_rows, read_patches)

    def _compute_similarity(self, features: Tensor) -> Tensor:
        """Return the cosines `(B, P, P)` between patches in the last layer, after centring it."""
        layer = features[..., -self.stem_width :]
        centred = F.normalize(layer - layer.mean(dim=1, keepdim=True), dim=-1)
        return centred @ centred.mT
