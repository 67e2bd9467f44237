"""The small merged-attention stack that `SigLIPEncoder` puts on SigLIP's towers."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.errors import require_fraction
from vlc_mm.models.backbones.staged import Encoding, ImageTokens, TextTokens, merged_attention
from vlc_mm.models.backbones.transformer import Transformer
from vlc_mm.ops import cosine_affinity

_FREQUENCIES = 6
# SigLIP's patch-text cosines spread by about 1/30, and the other inputs by 1.
_COSINE_GAIN = 30
# A step of the output layer should move a unit vector by little.
_OUTPUT_GAIN = 1 / 8


def _coordinates(grid: tuple[int, int], like: Tensor) -> Tensor:
    """Each patch's centre, from -2 to 2 across the image, and waves of it: `(P, channels)`."""
    axes = [(2 * torch.arange(side, device=like.device) + 1) / side - 1 for side in grid]
    centres = torch.stack(torch.meshgrid(*axes, indexing='ij'), dim=-1).flatten(0, 1)
    frequencies = torch.arange(1, _FREQUENCIES + 1, device=like.device) * math.pi / 2
    angles = (centres[..., None] * frequencies).flatten(1)
    return torch.cat([2 * centres, angles.sin() / 2, angles.cos() / 2], dim=-1).to(like.dtype)


def _as_planes(patches: Tensor, grid: tuple[int, int]) -> Tensor:
    return patches.mT.unflatten(2, grid)


def _zero_linear(in_channels: int, out_channels: int) -> nn.Linear:
    layer = nn.Linear(in_channels, out_channels)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class _Grouping(nn.Module):
    """Shares what a patch has learned with its neighbours, and with the patches that look like it.

    The towers' features know where an object ends. A few thousand boxes cannot teach that to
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
        nearby = self.neighbours(_as_planes(normalised, grid)).flatten(2).mT
        return self.look_alikes(shared.transpose(1, 2).flatten(2)) + nearby


class SigLIPFusion(nn.Module):
    """Computes what to add to SigLIP's vectors. Its output layer starts at zero.

    Args:
        tower_width: The size of SigLIP's vectors.
        detail_layers: How many layers' states follow a patch's vector in the image stem's output.
        arch: The `width`, `depth`, `heads` and `mlp_width` of the blocks.
    """

    def __init__(
        self,
        tower_width: int,
        detail_layers: int,
        vocab_size: int,
        max_text_length: int,
        arch: dict[str, Any],
        drop_rate: float,
        drop_path_rate: float,
    ) -> None:
        super().__init__()
        width, self.tower_width = arch['width'], tower_width
        self.drop_rate = require_fraction('backbone.drop_rate', drop_rate, closed=True)
        self.patch_input = nn.Linear((1 + detail_layers) * tower_width, width)
        self.coordinates = nn.Linear(2 + 4 * _FREQUENCIES, width)
        self.own_map = nn.Conv2d(2, width, 3, padding=1, padding_mode='replicate')
        self.sentence_input = nn.Linear(tower_width, width)
        self.token_input = nn.Linear(tower_width, width)
        # SigLIP's vectors hardly tell "left" from "right", so the words get vectors of their own.
        self.words = nn.Parameter(torch.randn(vocab_size, width) * 0.02)
        self.word_positions = nn.Parameter(torch.randn(max_text_length, width) * 0.02)
        self.modulation = _zero_linear(width, 2 * width)
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.transformer = Transformer(**arch, drop_path_rate=drop_path_rate)
        self.groupings = nn.ModuleList(_Grouping(width) for _ in range(arch['depth'] - 1))
        self.output = _zero_linear(width, tower_width)

    def _normalised(self, states: Tensor) -> Tensor:
        """Each layer's part of `states` `(B, L, C)`, standardised by itself."""
        parts = states.unflatten(-1, (-1, self.tower_width))
        return F.layer_norm(parts, (self.tower_width,)).flatten(-2)

    def _embed_text(self, text: TextTokens) -> TextTokens:
        ids = cast(Tensor, text.ids)
        states = F.dropout(self._normalised(text.states), self.drop_rate, self.training)
        tokens = self.token_input(states[:, 1:]) + F.embedding(ids[:, 1:], self.words)
        tokens = tokens + self.word_positions[: tokens.shape[1]]
        real = torch.ones_like(tokens[..., :1]) if text.mask is None else text.mask[:, 1:, None]
        mean = (tokens * real).sum(dim=1) / real.sum(dim=1)
        sentence = self.sentence_input(states[:, 0]) + mean
        return TextTokens(torch.cat([sentence[:, None], tokens], dim=1), text.mask)

    def _own_map_features(self, image: ImageTokens, text: TextTokens) -> Tensor:
        """A 3 x 3 convolution of SigLIP's own cosines, as they are and standardised."""
        vectors = image.states[..., : self.tower_width]
        cosines = cosine_affinity(text.states[:, :1], vectors).mT
        variance, mean = torch.var_mean(cosines, dim=1, keepdim=True, unbiased=False)
        maps = [_COSINE_GAIN * cosines, (cosines - mean) / (variance + 1e-8).sqrt()]
        return self.own_map(_as_planes(torch.cat(maps, dim=-1), image.grid)).flatten(2).mT

    def _embed_image(self, features: Tensor, image: ImageTokens, text: TextTokens | None) -> Tensor:
        # Neighbouring patches are so alike that a channel must be dropped from all of them.
        kept = F.dropout(torch.ones_like(features[:, :1]), self.drop_rate, self.training)
        patches = self.patch_input(features * kept)
        patches = patches + self.coordinates(_coordinates(image.grid, image.states))
        return patches if text is None else patches + self._own_map_features(image, text)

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
            patches = patches + self.neighbours(_as_planes(patches, grid)).flatten(2).mT
            image, similarity = replace(image, states=patches), self._similarity(features)
        blocks = partial(self._run_blocks, similarity, grid)
        fused = merged_attention(blocks, image, words, output_rows, read_patches)
        return replace(
            fused,
            text=_OUTPUT_GAIN * self.output(fused.text),
            patches=_OUTPUT_GAIN * self.output(fused.patches),
        )

    def _similarity(self, features: Tensor) -> Tensor:
        """Cosines `(B, P, P)` in the last of the layers, without what all its patches share."""
        layer = features[..., -self.tower_width :]
        centred = F.normalize(layer - layer.mean(dim=1, keepdim=True), dim=-1)
        return centred @ centred.mT
