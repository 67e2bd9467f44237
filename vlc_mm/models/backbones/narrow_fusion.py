"""A narrow merged-attention stack, which a few thousand boxes can train on frozen stems."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.errors import InputError, require_fraction
from vlc_mm.models.backbones.staged import Encoding, ImageTokens, TextTokens, merged_attention
from vlc_mm.models.backbones.transformer import Transformer

_FREQUENCIES = 6


def _coordinates(grid: tuple[int, int], like: Tensor) -> Tensor:
    """Each patch's centre, from -2 to 2 across the image, and waves of it: `(P, channels)`."""
    axes = [(2 * torch.arange(side, device=like.device) + 1) / side - 1 for side in grid]
    centres = torch.stack(torch.meshgrid(*axes, indexing='ij'), dim=-1).flatten(0, 1)
    frequencies = torch.arange(1, _FREQUENCIES + 1, device=like.device) * math.pi / 2
    angles = (centres[..., None] * frequencies).flatten(1)
    return torch.cat([2 * centres, angles.sin() / 2, angles.cos() / 2], dim=-1).to(like.dtype)


def as_planes(patches: Tensor, grid: tuple[int, int]) -> Tensor:
    """From `(B, P, C)` to `(B, C, rows, columns)`, for a convolution."""
    return patches.mT.unflatten(2, grid)


def zero_linear(in_channels: int, out_channels: int) -> nn.Linear:
    """A linear layer that starts by giving zeros."""
    layer = nn.Linear(in_channels, out_channels)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class _Grouping(nn.Module):
    """Shares what a patch has learned with its neighbours, and with the patches that look like it.

    The stem's features know where an object ends. A few thousand boxes cannot teach that to
    attention, so these two heads take their weights from the features.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        # One head reaches across the image, and the other stays near.
        self.log_sharpness = nn.Parameter(torch.tensor([2.5, 2.0]))
        self.log_distance_cost = nn.Parameter(torch.tensor([-1.0, 0.5]))
        self.look_alikes = nn.Linear(width, width)
        self.neighbours = nn.Conv2d(width, width, 5, padding=2, groups=width)

    def forward(self, patches: Tensor, similarity: Tensor, grid: tuple[int, int]) -> Tensor:
        """What to add to `patches` `(B, P, D)`, whose features have the cosines `(B, P, P)`."""
        centres = _coordinates(grid, self.log_sharpness)[:, :2]
        distances = (centres[:, None] - centres).square().sum(dim=-1)
        logits = similarity[:, None] * self.log_sharpness.exp().view(2, 1, 1)
        logits = logits - distances * self.log_distance_cost.exp().view(2, 1, 1)
        normalised = F.layer_norm(patches, patches.shape[-1:])
        shared = logits.softmax(dim=-1) @ normalised.unflatten(-1, (2, -1)).transpose(1, 2)
        nearby = self.neighbours(as_planes(normalised, grid)).flatten(2).mT
        return self.look_alikes(shared.transpose(1, 2).flatten(2)) + nearby


class NarrowFusion(nn.Module):
    """Projects the stems' features to a small width, and fuses them there.

    Args:
        stem_width: The size of a token's state, and of a patch's state in one layer.
        image_layers: How many layers' states the image stem gives side by side. The last of them
            decides which patches look alike.
        arch: The `width`, `depth`, `heads` and `mlp_width` of the blocks.
        drop_rate: The share of the stems' channels that is dropped in training.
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
        # The stem's vectors hardly tell "left" from "right", so the words get vectors of their own.
        self.words = nn.Parameter(torch.randn(vocab_size, width) * 0.02)
        self.word_positions = nn.Parameter(torch.randn(max_text_length, width) * 0.02)
        self.modulation = zero_linear(width, 2 * width)
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.transformer = Transformer(**arch, drop_path_rate=drop_path_rate)
        self.groupings = nn.ModuleList(_Grouping(width) for _ in range(arch['depth'] - 1))

    def _normalised(self, states: Tensor) -> Tensor:
        """Each layer's part of `states` `(B, L, C)`, standardised by itself."""
        parts = states.unflatten(-1, (-1, self.stem_width))
        return F.layer_norm(parts, (self.stem_width,)).flatten(-2)

    def _embed_text(self, text: TextTokens) -> TextTokens:
        ids = cast(Tensor, text.ids)
        states = F.dropout(self._normalised(text.states), self.drop_rate, self.training)
        tokens = self.token_input(states[:, 1:]) + F.embedding(ids[:, 1:], self.words)
        tokens = tokens + self.word_positions[: tokens.shape[1]]
        real = torch.ones_like(tokens[..., :1]) if text.mask is None else text.mask[:, 1:, None]
        mean = (tokens * real).sum(dim=1) / real.sum(dim=1)
        sentence = self.sentence_input(states[:, 0]) + mean
        return TextTokens(torch.cat([sentence[:, None], tokens], dim=1), text.mask)

    def _embed_image(self, features: Tensor, image: ImageTokens, text: TextTokens | None) -> Tensor:
        # Neighbouring patches are so alike that a channel must be dropped from all of them.
        kept = F.dropout(torch.ones_like(features[:, :1]), self.drop_rate, self.training)
        patches = self.patch_input(features * kept)
        return patches + self.coordinates(_coordinates(image.grid, image.states))

    def _run_blocks(
        self,
        similarity: Tensor | None,
        grid: tuple[int, int],
        sequence: Tensor,
        key_mask: Tensor | None,
        rows: Tensor | None,
    ) -> Tensor:
        count = grid[0] * grid[1]
        for block, grouping in enumerate(self.groupings):
            sequence = self.transformer.run_blocks(sequence, key_mask, slice(block, block + 1))
            if similarity is not None:
                words, patches = sequence[:, :-count], sequence[:, -count:]
                sequence = torch.cat([words, patches + grouping(patches, similarity, grid)], dim=1)
        return self.transformer(sequence, key_mask, rows, first_block=len(self.groupings))

    def forward(
        self,
        image: ImageTokens | None,
        text: TextTokens | None,
        output_rows: Tensor | None,
        read_patches: bool,
    ) -> Encoding:
        """Takes the arguments of `StagedBackbone.fuse`."""
        words = None if text is None else self._embed_text(text)
        similarity, grid = None, (0, 0)
        if image is not None:
            features, grid = self._normalised(image.states), image.grid
            patches = self._embed_image(features, image, text)
            if words is not None:
                scale, shift = self.modulation(words.states[:, :1]).chunk(2, dim=-1)
                patches = patches * (1 + scale) + shift
            patches = patches + self.neighbours(as_planes(patches, grid)).flatten(2).mT
            image, similarity = replace(image, states=patches), self._similarity(features)
        blocks = partial(self._run_blocks, similarity, grid)
        return merged_attention(blocks, image, words, output_rows, read_patches)

    def _similarity(self, features: Tensor) -> Tensor:
        """Cosines `(B, P, P)` in the last of the layers, without what all its patches share."""
        layer = features[..., -self.stem_width :]
        centred = F.normalize(layer - layer.mean(dim=1, keepdim=True), dim=-1)
        return centred @ centred.mT
