"""The embeddings that turn token ids and patches into the transformer's input (section 3.2)."""

import torch
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.checkpoints.converters import bert
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.transformer import NORM_EPS
from vlc_mm.ops.patches import gather_rows, make_sincos_table, resize_positions, stretch_positions

BERT_NORM_EPS = 1e-12


class TextEmbedding(nn.Module):
    """Word, position and modality embeddings, with a LayerNorm, as in BERT.

    Args:
        vocab_size: The number of rows in the word embedding table.
        max_length: The maximum number of tokens in a text.
        width: The size of an embedding.
        modality_after_norm: Add the modality embedding after the LayerNorm, as the authors' code
            does. The paper and BERT add it before.
        drop_rate: The probability of dropout after the LayerNorm.
    """

    def __init__(
        self,
        vocab_size: int,
        max_length: int,
        width: int,
        modality_after_norm: bool,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.modality_after_norm = modality_after_norm
        self.words = nn.Parameter(torch.randn(vocab_size, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(max_length, width) * 0.02)
        self.modality = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width, eps=BERT_NORM_EPS)
        self.drop = nn.Dropout(drop_rate)

    def load_bert(self, source: str) -> None:
        """Copy in the embeddings of a BERT, given by its Hugging Face name or its path.

        Raises:
            InputError: If its vocabulary size or width differs from this module's.
        """
        pretrained, state = bert.convert(read_checkpoint(source)), self.state_dict()
        if 'embed.words' not in pretrained or pretrained['embed.words'].shape != self.words.shape:
            vocab_size, width = self.words.shape
            raise InputError(
                f'{source} has no word embeddings of {vocab_size} x {width}. Set pretrained_words '
                "to a BERT with the encoder's vocabulary and width, or to None."
            )
        positions = pretrained['embed.positions'][: len(self.positions)]
        state['positions'][: len(positions)] = positions
        # BERT adds its token type before the LayerNorm, wherever our modality is added.
        state['positions'] += pretrained['embed.modality']
        for name in ('words', 'norm.weight', 'norm.bias'):
            state[name].copy_(pretrained[f'embed.{name}'])
        print_log(f'Text embeddings from {source}', logger='current')

    def forward(self, ids: Tensor) -> Tensor:
        """Embed token ids `(B, T)` as `(B, T, width)`."""
        if ids.shape[1] > len(self.positions):
            raise InputError(
                f'The text has {ids.shape[1]} tokens, but the encoder takes at most '
                f'{len(self.positions)}. Shorten it, or raise max_text_length.'
            )
        x = F.embedding(ids, self.words) + self.positions[: ids.shape[1]]
        if self.modality_after_norm:
            return self.drop(self.norm(x)) + self.modality
        return self.drop(self.norm(x + self.modality))


class PatchEmbedding(nn.Module):
    """A linear projection of each patch, plus position and modality embeddings.

    Args:
        grid: The (rows, columns) of the position table. It is resized for other image sizes.
        patch_size: The side of a patch in pixels.
        width: The size of an embedding.
        embedding: As for `VLCEncoder`. 'paper' ends with a LayerNorm. 'release' and 'vilt' have
            none, and put a class token before the patches.
    """

    def __init__(self, grid: tuple[int, int], patch_size: int, width: int, embedding: str) -> None:
        super().__init__()
        self.embedding = embedding
        self.projection = nn.Linear(3 * patch_size**2, width)
        self.positions = nn.Parameter(make_sincos_table(grid, width))
        self.modality = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width, eps=NORM_EPS) if embedding == 'paper' else None
        # MAE's class token, with its position added in.
        self.class_token = None if embedding == 'paper' else nn.Parameter(torch.randn(width) * 0.02)

    def _fit_positions(self, grid: tuple[int, ...], patch_mask: Tensor | None) -> Tensor:
        """Resize the position table to `(*grid, D)`, or for ViLT's padding to `(B, *grid, D)`."""
        if self.embedding != 'vilt':
            return resize_positions(self.positions, grid)
        if patch_mask is None:
            return stretch_positions(self.positions, grid)
        valid = patch_mask.reshape(-1, *grid)
        sizes = torch.stack([valid[:, :, 0].sum(dim=1), valid[:, 0].sum(dim=1)], dim=1)
        return stretch_positions(self.positions, grid, sizes)

    def forward(
        self,
        patches: Tensor,
        visible: Tensor | None,
        patch_mask: Tensor | None = None,
        type_shift: Tensor | None = None,
    ) -> Tensor:
        """Embed the output of `patchify`. See `StagedBackbone.image_stem` for the other arguments.

        Returns:
            `(B, L, width)`: the class token if there is one, then all patches or the visible ones.
        """
        positions = self._fit_positions(patches.shape[1:3], patch_mask).flatten(-3, -2)
        patches = patches.flatten(1, 2)
        if visible is not None:
            patches = gather_rows(patches, visible)
            if positions.ndim == 2:
                positions = F.embedding(visible, positions)
            else:
                positions = gather_rows(positions, visible)
        x = self.projection(patches) + positions
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(x.shape[0], 1, -1), x], dim=1)
        x = x + (self.modality if type_shift is None else self.modality + type_shift[:, None])
        return x if self.norm is None else self.norm(x)
