"""Multi-head attention for the transformer's blocks.

docs/benchmarks.md says what is gained where these functions do not use torch's fused kernel.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.compat.old_torch import is_compiling

# This many scores stay in a CPU's cache, and their memory is reused without page faults.
_SCORES_AT_ONCE = 2**20


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape `(B, L, D)` to `(B, heads, L, D / heads)`."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape `(B, heads, L, D / heads)` to `(B, L, D)`."""
    return x.transpose(1, 2).flatten(2)


def _attend_explicitly(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Attend from scaled queries. `bias` is added to the scores of the first keys."""
    scores = query @ key.mT
    if bias is not None:  # A constant changes no gradient, so autograd need not see it.
        scores.detach()[..., : bias.shape[-1]].add_(bias)
    return scores.softmax(dim=-1) @ value


def _attend_in_chunks(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None) -> Tensor:
    """Attend with a few heads at a time, which on a CPU in bf16 beats the fused kernel."""
    batch, heads, rows, head_width = query.shape
    inputs = [query * head_width**-0.5, key, value]
    if key_mask is not None:
        # Adding is faster than `masked_fill`, and the patches after the text seldom need a mask.
        masked_columns = (~key_mask).any(dim=0).nonzero()[:, 0].tolist()
        key_mask = key_mask[:, : max(masked_columns, default=0) + 1]
        bias = query.new_zeros(key_mask.shape).masked_fill(~key_mask, -torch.inf)
        inputs.append(bias[:, None, None].expand(-1, heads, -1, -1))
    size = max(1, _SCORES_AT_ONCE // (rows * key.shape[2]))
    chunks = (tensor.flatten(0, 1).split(size) for tensor in inputs)
    return torch.cat(list(map(_attend_explicitly, *chunks))).unflatten(0, (batch, heads))


def attend(query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None) -> Tensor:
    """Compute scaled dot-product attention.

    Args:
        query: `(B, heads, R, head_width)`.
        key: `(B, heads, L, head_width)`.
        value: `(B, heads, L, head_width)`.
        key_mask: Booleans `(B, L)`, false on the keys to ignore. None attends to all.

    Returns:
        The attended values, in the shape of `query`.
    """
    mask = None if key_mask is None else key_mask[:, None, None]
    if query.device.type != 'cpu' or query.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value, mask)
    if not is_compiling():  # The number of chunks would tie a graph to one shape.
        return _attend_in_chunks(query, key, value, key_mask)
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ value


def attend_unprojected(
    query: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, key_mask: Tensor | None
) -> Tensor:
    """Compute what `attend` does, without projecting `inputs` to keys and values.

    This is cheaper when there are few queries, such as [CLS] alone. The queries are multiplied by
    the keys' weight instead, and the values' projection is applied after the weighted sum. The
    keys' bias adds the same to all scores of a query, so the softmax cancels it.

    Args:
        query: `(B, heads, R, head_width)`.
        inputs: The hidden states `(B, L, D)` that the keys and values would be projected from.
        weight: The keys' weight stacked on the values', `(2 * D, D)`.
        bias: The keys' bias followed by the values', `(2 * D,)`.
        key_mask: Booleans `(B, L)`, false on the inputs to ignore. None attends to all.

    Returns:
        The attended values, in the shape of `query`.
    """
    heads, rows, head_width = query.shape[1:]
    key_weight, value_weight = weight.unflatten(0, (2, heads, head_width)).unbind()
    value_bias = bias.view(2, heads, 1, head_width)[1]
    query = torch.einsum('bhrd,hdc->bhrc', query * head_width**-0.5, key_weight).flatten(1, 2)
    inputs = inputs.to(query.dtype)
    scores = query @ inputs.mT
    if key_mask is not None:
        scores = scores.masked_fill(~key_mask[:, None], -torch.inf)
    attended = (scores.softmax(dim=-1) @ inputs).unflatten(1, (heads, rows))
    return torch.einsum('bhrc,hdc->bhrd', attended, value_weight) + value_bias
