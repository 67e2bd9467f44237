"""The pre-norm transformer that the encoder and the MIM decoder share."""

from typing import Any

import torch
from mmcv.cnn.bricks import DropPath
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from vlc_mm.errors import InputError
from vlc_mm.ops.attention import attend, attend_unprojected
from vlc_mm.ops.patches import gather_rows

NORM_EPS = 1e-6


class Block(nn.Module):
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

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _attend_rows(self, x: Tensor, key_mask: Tensor | None, rows: Tensor) -> Tensor:
        normed, sizes = self.norm1(x), [x.shape[-1], 2 * x.shape[-1]]
        weights, biases = self.qkv.weight.split(sizes), self.qkv.bias.split(sizes)
        query = self._heads(F.linear(gather_rows(normed, rows), weights[0], biases[0]))
        # A row then costs each head's width in full, where all keys would cost the width squared.
        if 2 * rows.shape[1] * self.heads <= x.shape[-1]:
            return attend_unprojected(query, normed, weights[1], biases[1], key_mask)
        key, value = map(self._heads, F.linear(normed, weights[1], biases[1]).chunk(2, dim=-1))
        return attend(query, key, value, key_mask)

    def forward(self, x: Tensor, key_mask: Tensor | None, rows: Tensor | None) -> Tensor:
        if rows is None:
            query, key, value = map(self._heads, self.qkv(self.norm1(x)).chunk(3, dim=-1))
            attended = attend(query, key, value, key_mask)
        else:
            attended, x = self._attend_rows(x, key_mask, rows), gather_rows(x, rows)
        x = x + self.drop_path(self.proj(attended.transpose(1, 2).flatten(2)))
        return x + self.drop_path(self.fc2(F.gelu(self.fc1(self.norm2(x)))))


class Transformer(nn.Module):
    """Blocks and a final LayerNorm. The drop-path rate rises linearly with depth.

    LayerNorm's epsilon travels with the weights, because MAE's layouts disagree on it.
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
        super()._load_from_state_dict(*args, **kwargs)
        state, prefix = args[:2]
        if (eps := state.get(f'{prefix}norm_eps')) is not None:
            for layer in self.modules():
                if isinstance(layer, nn.LayerNorm):
                    layer.eps = float(eps)

    def run_blocks(
        self, x: Tensor, key_mask: Tensor | None, blocks: slice, rows: Tensor | None = None
    ) -> Tensor:
        """`forward` through some of the blocks, without the final LayerNorm."""
        for block in [*self.blocks][blocks]:
            wanted = rows if block is self.blocks[-1] else None
            if self.with_cp and torch.is_grad_enabled():
                x = checkpoint(block, x, key_mask, wanted, use_reentrant=False)
            else:
                x = block(x, key_mask, wanted)
        return x

    def forward(
        self, x: Tensor, key_mask: Tensor | None, rows: Tensor | None, first_block: int = 0
    ) -> Tensor:
        """Transform `x` `(B, L, D)`, attending only where `key_mask` `(B, L)` is true.

        Given `rows` `(B, R)`, the last block computes and returns those rows alone.
        """
        return self.norm(self.run_blocks(x, key_mask, slice(first_block, None), rows))
