"""The modality-specific projections (section 3.2)."""

import torch
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.checkpoints.converters import bert
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.transformer import NORM_EPS
from vlc_mm.ops.patches import gather_rows, resize_positions, sincos_positions, stretch_positions

BERT_NORM_EPS = 1e-12


class TextEmbedding(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        max_length: int,
        width: int,
        as_released: bool,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.as_released = as_released
        self.words = nn.Parameter(torch.randn(vocab_size, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(max_length, width) * 0.02)
        self.modality = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width, eps=BERT_NORM_EPS)
        self.drop = nn.Dropout(drop_rate)

    def load_bert(self, source: str) -> None:
        """Start from the embeddings of the BERT at `source`."""
        stored, own = bert.convert(read_checkpoint(source)), self.state_dict()
        if 'embed.words' not in stored or stored['embed.words'].shape != self.words.shape:
            vocab_size, width = self.words.shape
            raise InputError(
                f'{source} has no word embeddings of {vocab_size} x {width}. Give '
                "pretrained_words a BERT with the encoder's vocabulary and width, or None."
            )
        positions = stored['embed.positions'][: len(self.positions)]
        own['positions'][: len(positions)] = positions
        # BERT adds its token type before the LayerNorm, whichever way our own is added.
        own['positions'] += stored['embed.modality']
        for name in ('words', 'norm.weight', 'norm.bias'):
            own[name].copy_(stored[f'embed.{name}'])
        print_log(f'Text embeddings from {source}', logger='current')

    def forward(self, ids: Tensor) -> Tensor:
        if ids.shape[1] > len(self.positions):
            raise InputError(
                f'The text has {ids.shape[1]} tokens, and the encoder takes {len(self.positions)}. '
                'Shorten it, or raise max_text_length.'
            )
        x = F.embedding(ids, self.words) + self.positions[: ids.shape[1]]
        if self.as_released:
            return self.drop(self.norm(x)) + self.modality
        return self.drop(self.norm(x + self.modality))


class PatchEmbedding(nn.Module):
    def __init__(self, grid: tuple[int, int], patch_size: int, width: int, embedding: str) -> None:
        super().__init__()
        as_released = embedding != 'paper'
        self.as_vilt = embedding == 'vilt'
        self.projection = nn.Linear(3 * patch_size**2, width)
        self.positions = nn.Parameter(sincos_positions(grid, width))
        self.modality = nn.Parameter(torch.zeros(width))
        self.norm = None if as_released else nn.LayerNorm(width, eps=NORM_EPS)
        # MAE's class token, with its position added in.
        self.class_token = nn.Parameter(torch.randn(width) * 0.02) if as_released else None

    def _positions(self, grid: tuple[int, ...], patch_mask: Tensor | None) -> Tensor:
        if not self.as_vilt:
            return resize_positions(self.positions, grid)
        if patch_mask is None:
            return stretch_positions(self.positions, grid)
        real = patch_mask.reshape(-1, *grid)
        sizes = torch.stack([real[:, :, 0].sum(dim=1), real[:, 0].sum(dim=1)], dim=1)
        return stretch_positions(self.positions, grid, sizes)

    def forward(
        self,
        patches: Tensor,
        visible: Tensor | None,
        patch_mask: Tensor | None = None,
        type_shift: Tensor | None = None,
    ) -> Tensor:
        """Embed `patches` `(B, rows, columns, values)`, or only those at `visible` `(B, V)`."""
        positions = self._positions(patches.shape[1:3], patch_mask).flatten(-3, -2)
        patches = patches.flatten(1, 2)
        if visible is not None:
            patches, shared = gather_rows(patches, visible), positions.ndim == 2
            positions = (
                F.embedding(visible, positions) if shared else gather_rows(positions, visible)
            )
        x = self.projection(patches) + positions
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(x.shape[0], 1, -1), x], dim=1)
        x = x + (self.modality if type_shift is None else self.modality + type_shift[:, None])
        return x if self.norm is None else self.norm(x)
