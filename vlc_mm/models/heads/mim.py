"""The head for masked image modelling, or MIM (equation 4)."""

import math

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from vlc_mm.errors import InputError, require_fraction
from vlc_mm.models.backbones.staged import Encoding
from vlc_mm.models.backbones.transformer import Transformer
from vlc_mm.models.heads.output import HeadOutput
from vlc_mm.ops.patches import gather_rows, make_sincos_table, patchify, resize_positions


@MODELS.register_module()
class VLCMIMHead(nn.Module):
    """The head for masked image modeling (MIM). It is MAE's decoder, and predicts masked pixels.

    Args:
        in_channels: The hidden size of the backbone. The task sets it.
        grid: The (rows, columns) of the position embeddings. The task sets it.
        patch_size: The side length of a patch in pixels. The task sets it.
        width: The hidden size of the decoder.
        depth: The number of decoder blocks.
        heads: The number of attention heads in a decoder block.
        mask_ratio: The fraction of patches that are hidden from the encoder.
        norm_pix: Standardize the pixels of each target patch, as the authors' code does.
        with_cp: Use gradient checkpointing, to save memory. It defaults to the backbone's setting.
        loss_weight: The weight of this head's loss.
        decode_ratio: The fraction of the masked patches to reconstruct. The decoder skips the
            others, as in CrossMAE, which makes training faster.
    """

    positions: Tensor
    class_position: Tensor

    def __init__(
        self,
        in_channels: int,
        grid: tuple[int, int],
        patch_size: int,
        width: int = 512,
        depth: int = 8,
        heads: int = 16,
        mask_ratio: float = 0.6,
        norm_pix: bool = False,
        with_cp: bool = False,
        loss_weight: float = 1.0,
        decode_ratio: float = 1.0,
    ) -> None:
        super().__init__()
        if not require_fraction('mim_head.decode_ratio', decode_ratio, closed=True):
            raise InputError('mim_head.decode_ratio is 0. Raise it, or set mim_head to None.')
        self.decode_ratio = decode_ratio
        self.mask_ratio = require_fraction('mim_head.mask_ratio', mask_ratio)
        self.patch_size = patch_size
        self.norm_pix = norm_pix
        self.loss_weight = loss_weight
        self.embed = nn.Linear(in_channels, width)
        self.mask_token = nn.Parameter(torch.randn(width) * 0.02)
        self.register_buffer('positions', make_sincos_table(grid, width))
        self.register_buffer('class_position', torch.zeros(width))
        self.transformer = Transformer(width, depth, heads, 4 * width, with_cp=with_cp)
        self.predict = nn.Linear(width, 3 * patch_size**2)

    def forward(self, encoding: Encoding, visible: Tensor, hidden: Tensor) -> Tensor:
        """Predict the pixels of the masked patches.

        Args:
            encoding: The backbone's output for the visible patches.
            visible: Their indices `(B, V)`.
            hidden: The indices `(B, M)` of the patches to predict.

        Returns:
            Normalised pixels `(B, M, 3 * patch_size ** 2)`, in the order of `patchify`.
        """
        positions = resize_positions(self.positions, encoding.grid).flatten(0, 1)
        # Attention ignores order, so the hidden patches go last instead of back in their places.
        parts = [
            self.embed(encoding.class_token) + self.class_position,
            self.embed(encoding.patches) + positions[visible],
            self.mask_token + positions[hidden],
        ]
        sequence = torch.cat(parts, dim=1)
        length = sequence.shape[1]
        rows = torch.arange(length - hidden.shape[1], length, device=hidden.device)
        return self.predict(self.transformer(sequence, None, rows.expand_as(hidden)))

    def score(
        self, encoding: Encoding, images: Tensor, visible: Tensor, hidden: Tensor
    ) -> HeadOutput:
        """Compute each image's mean squared error on its masked patches.

        Only a fraction `decode_ratio` of them is decoded and scored.

        `images` `(B, 3, H, W)` is the backbone's normalized input. `hidden` must be in random
        order, because the decoded patches are taken from its start. See `forward` for the other
        arguments.
        """
        hidden = hidden[:, : math.ceil(self.decode_ratio * hidden.shape[1])]
        target = gather_rows(patchify(images, self.patch_size).flatten(1, 2), hidden)
        if self.norm_pix:
            variance, mean = torch.var_mean(target, dim=-1, keepdim=True)
            target = (target - mean) / (variance + 1e-6).sqrt()
        return HeadOutput((self(encoding, visible, hidden) - target).square().mean(dim=(1, 2)))
