"""Attention, by the way that suits the device and the precision."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from vlc_mm.compat.old_torch import is_compiling

_SCORES_AT_ONCE = 2**20


def _parts(query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice]]:
    """Samples and heads whose scores stay in the cache together."""
    batch, heads, rows, _ = query.shape
    fitting = max(1, _SCORES_AT_ONCE // max(1, rows * key.shape[2]))
    samples = max(1, fitting // heads)
    for first in range(0, batch, samples):
        for head in range(0, heads, fitting):
            yield slice(first, first + samples), slice(head, head + fitting)


def _weights(scaled: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = scaled @ key.mT
    return (scores if bias is None else scores.add_(bias)).softmax(dim=-1)


def _like(heads: Tensor) -> Tensor:
    """Laid out by token, so that joining the heads again copies nothing."""
    return heads.new_empty(heads.transpose(1, 2).shape).transpose(1, 2)


class _ByProducts(torch.autograd.Function):
    """Like a fused kernel, it keeps no weights for the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(query, key, value, bias)
        out, scale = _like(query), query.shape[-1] ** -0.5
        for at in _parts(query, key):
            out[at] = _weights(query[at] * scale, key[at], _of(bias, at)) @ value[at]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        query, key, value, bias = ctx.saved_tensors
        of_query, of_key, of_value = map(_like, (query, key, value))
        scale = query.shape[-1] ** -0.5
        for at in _parts(query, key):
            scaled, keys, own = query[at] * scale, key[at].contiguous(), grad[at].contiguous()
            weights = _weights(scaled, keys, _of(bias, at))
            of_scores = torch._softmax_backward_data(own @ value[at].mT, weights, -1, grad.dtype)
            of_query[at] = (of_scores @ keys).mul_(scale)
            # In this order it is the small factor that is transposed.
            of_key[at], of_value[at] = (scaled.mT @ of_scores).mT, (own.mT @ weights).mT
        return of_query, of_key, of_value, None


def _of(bias: Tensor | None, at: tuple[slice, slice]) -> Tensor | None:
    return None if bias is None else bias[at[0]]


def attend(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None) -> Tensor:
    """Of `(B, heads, L, D)`, where `key_mask` `(B, L)` is true."""
    mask = None if key_mask is None else key_mask[:, None, None]
    if query.device.type != 'cpu' or query.dtype != torch.bfloat16 or is_compiling():
        return F.scaled_dot_product_attention(query, key, value, mask)
    # In bf16 on a CPU, two matrix products beat the fused kernel.
    bias = None if mask is None else query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    return _ByProducts.apply(query, key, value, bias)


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
