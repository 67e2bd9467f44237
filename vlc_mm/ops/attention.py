"""Attention, by the way that suits the device and the precision."""

import torch
from torch import Tensor
from torch.nn import functional as F


def attend(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None) -> Tensor:
    """Of `(B, heads, L, D)`, where `key_mask` `(B, L)` is true."""
    mask = None if key_mask is None else key_mask[:, None, None]
    if query.device.type != 'cpu' or query.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value, mask)
    # In bf16 on a CPU, two matrix products beat the fused kernel: see docs/benchmarks.md.
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    return scores.softmax(dim=-1) @ value


def attend_unprojected(
    query: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, key_mask: Tensor | None
) -> Tensor:
    """`attend` for a few rows `(B, heads, R, D)`, without making the keys and values of `inputs`.

    `weight` and `bias` are those of both, the keys' first. The queries pass through the keys'
    projection backwards, and the values' is applied after the mixing. The keys' bias adds the same
    to all of a row's scores, and so cancels.
    """
    heads, rows, width = query.shape[1:]
    to_key, to_value = weight.unflatten(0, (2, heads, width)).unbind()
    probes = torch.einsum('bhrd,hdc->bhrc', query * width**-0.5, to_key).flatten(1, 2)
    inputs = inputs.to(probes.dtype)
    scores = probes @ inputs.mT
    if key_mask is not None:
        scores = scores.masked_fill(~key_mask[:, None], -torch.inf)
    mixed = (scores.softmax(dim=-1) @ inputs).unflatten(1, (heads, rows))
    return torch.einsum('bhrc,hdc->bhrd', mixed, to_value) + bias.view(2, heads, 1, width)[1]
