"""The pre-norm transformer that the encoder and the MIM decoder share."""

from typing import Any

import torch
from mmcv.cnn.bricks import DropPath
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from vlc_mm.errors import InputError
from vlc_mm.ops.patches import gather_rows

NORM_EPS = 1e-6


def _attend(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None) -> Tensor:
    mask = None if key_mask is None else key_mask[:, None, None]
    if query.device.type != 'cpu' or query.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value, mask)
    # In bf16 on a CPU, two matrix products beat the fused kernel.
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(dim=-1) @ value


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

    def forward(self, x: Tensor, key_mask: Tensor | None, rows: Tensor | None) -> Tensor:
        normed = self.norm1(x)
        if rows is None:
            parts = self.qkv(normed).chunk(3, dim=-1)
        else:
            sizes = [x.shape[-1], 2 * x.shape[-1]]
            weights, biases = self.qkv.weight.split(sizes), self.qkv.bias.split(sizes)
            queries = F.linear(gather_rows(normed, rows), weights[0], biases[0])
            parts = (queries, *F.linear(normed, weights[1], biases[1]).chunk(2, dim=-1))
            x = gather_rows(x, rows)
        query, key, value = (p.unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in parts)
        attended = _attend(query, key, value, key_mask).transpose(1, 2).flatten(2)
        x = x + self.drop_path(self.proj(attended))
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

    def forward(self, x: Tensor, key_mask: Tensor | None, rows: Tensor | None) -> Tensor:
        """Transform `x` `(B, L, D)`, attending only where `key_mask` `(B, L)` is true.

        Given `rows` `(B, R)`, the last block computes and returns those rows alone.
        """
        for block in self.blocks:
            wanted = rows if block is self.blocks[-1] else None
            if self.with_cp and torch.is_grad_enabled():
                x = checkpoint(block, x, key_mask, wanted, use_reentrant=False)
            else:
                x = block(x, key_mask, wanted)
        return self.norm(x)
