"""The pre-norm transformer of ViT and MAE, which the backbones and the MIM head share."""

from typing import Any

import torch
from mmcv.cnn.bricks import DropPath
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from vlc_mm.errors import InputError
from vlc_mm.ops.attention import attend, attend_unprojected, merge_heads, split_heads
from vlc_mm.ops.patches import gather_rows

NORM_EPS = 1e-6


class Block(nn.Module):
    """Self-attention and an MLP, each with a LayerNorm before it and a residual connection.

    Args:
        width: The size of a hidden state.
        heads: The number of attention heads.
        mlp_width: The size of the MLP's hidden layer.
        drop_path: The probability that a sample skips a residual branch in training.
    """

    def __init__(self, width: int, heads: int, mlp_width: int, drop_path: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, eps=NORM_EPS)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, eps=NORM_EPS)
        self.fc1 = nn.Linear(width, mlp_width)
        self.fc2 = nn.Linear(mlp_width, width)
        self.drop_path = DropPath(drop_path)
        for layer in (self.qkv, self.proj, self.fc1, self.fc2):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def _attend(self, x: Tensor, key_mask: Tensor | None, rows: Tensor | None) -> Tensor:
        """Attend to all of `x`, from all of it or from `rows`. The heads are not yet merged."""
        # A layer with an adapter computes more than its weight shows, so it must be called whole.
        if rows is None or type(self.qkv) is not nn.Linear:
            query, key, value = self.qkv(x).chunk(3, dim=-1)
            query = query if rows is None else gather_rows(query, rows)
            query, key, value = (split_heads(t, self.heads) for t in (query, key, value))
            return attend(query, key, value, key_mask)
        width = x.shape[-1]
        query_weight, kv_weight = self.qkv.weight.split([width, 2 * width])
        query_bias, kv_bias = self.qkv.bias.split([width, 2 * width])
        query = split_heads(F.linear(gather_rows(x, rows), query_weight, query_bias), self.heads)
        # A token costs about rows * heads * width without the projections, and width ** 2 with.
        if 2 * rows.shape[1] * self.heads <= width:
            return attend_unprojected(query, x, kv_weight, kv_bias, key_mask)
        key, value = F.linear(x, kv_weight, kv_bias).chunk(2, dim=-1)
        return attend(query, split_heads(key, self.heads), split_heads(value, self.heads), key_mask)

    def forward(self, x: Tensor, key_mask: Tensor | None, rows: Tensor | None) -> Tensor:
        """Apply the block. See `Transformer.forward` for the arguments and the result."""
        attended = self._attend(self.norm1(x), key_mask, rows)
        if rows is not None:
            x = gather_rows(x, rows)
        x = x + self.drop_path(self.proj(merge_heads(attended)))
        return x + self.drop_path(self.fc2(F.gelu(self.fc1(self.norm2(x)))))


class Transformer(nn.Module):
    """A stack of blocks and a final LayerNorm.

    The LayerNorms' epsilon is saved with the weights, as `norm_eps`, because MAE's published
    checkpoints differ in it.

    Args:
        width: The size of a hidden state.
        depth: The number of blocks.
        heads: The number of attention heads.
        mlp_width: The size of each MLP's hidden layer.
        drop_path_rate: The last block's rate of stochastic depth. It rises linearly from 0.
        with_cp: Use gradient checkpointing: recompute each block in the backward pass.
    """

    norm_eps: Tensor

    def __init__(
        self,
        width: int,
        depth: int,
        heads: int,
        mlp_width: int,
        drop_path_rate: float = 0.0,
        with_cp: bool = False,
    ) -> None:
        super().__init__()
        if width % heads:
            raise InputError(f'A width of {width} does not divide into {heads} attention heads.')
        rates = [drop_path_rate * index / max(1, depth - 1) for index in range(depth)]
        self.blocks = nn.ModuleList(Block(width, heads, mlp_width, rate) for rate in rates)
        self.norm = nn.LayerNorm(width, eps=NORM_EPS)
        self.with_cp = with_cp
        self.register_buffer('norm_eps', torch.tensor(NORM_EPS))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Load the weights, and give the checkpoint's epsilon to every LayerNorm."""
        super()._load_from_state_dict(*args, **kwargs)
        state, prefix = args[:2]
        if (eps := state.get(f'{prefix}norm_eps')) is not None:
            for layer in self.modules():
                if isinstance(layer, nn.LayerNorm):
                    layer.eps = float(eps)

    def run_blocks(
        self, x: Tensor, key_mask: Tensor | None, blocks: slice, rows: Tensor | None = None
    ) -> Tensor:
        """Apply a slice of the blocks, without the final LayerNorm.

        The other arguments are those of `forward`. `rows` affects only the stack's last block.
        """
        for block in list(self.blocks)[blocks]:
            block_rows = rows if block is self.blocks[-1] else None
            if self.with_cp and torch.is_grad_enabled():
                x = checkpoint(block, x, key_mask, block_rows, use_reentrant=False)
            else:
                x = block(x, key_mask, block_rows)
        return x

    def forward(
        self, x: Tensor, key_mask: Tensor | None, rows: Tensor | None, first_block: int = 0
    ) -> Tensor:
        """Apply the blocks and the final LayerNorm.

        Args:
            x: Hidden states `(B, L, D)`.
            key_mask: Booleans `(B, L)`, false on padding, or None if there is no padding.
            rows: Indices `(B, R)` of the outputs that are needed, or None for all. The last block
                then computes no others.
            first_block: The index of the block to start at.

        Returns:
            Hidden states `(B, L, D)`, or with `rows`, `(B, R, D)`.
        """
        return self.norm(self.run_blocks(x, key_mask, slice(first_block, None), rows))
