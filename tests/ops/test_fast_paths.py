"""Optimised attention and box search, each against a simple reference implementation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from vlc_mm.models.backbones.transformer import Transformer
from vlc_mm.ops import attention
from vlc_mm.ops.decoding import compute_search_grid
from vlc_mm.ops.exact_search import search_exact


def plain_attention(query, key, value, mask):
    scores = query @ key.mT / query.shape[-1] ** 0.5
    return scores.masked_fill(~mask[:, None, None], -torch.inf).softmax(-1) @ value


def assert_same_with_gradients(actual, reference, inputs, atol=1e-10):
    direction = torch.randn_like(reference)
    results, expected = (
        [out, *torch.autograd.grad(out, inputs, direction)] for out in (actual, reference)
    )
    torch.testing.assert_close(results, expected, atol=atol, rtol=0)


def random_key_mask(batch, length):
    return torch.arange(length) < torch.randint(1, length + 1, (batch, 1))


SIZES = dict.fromkeys(('batch', 'heads', 'rows', 'length'), st.integers(1, 5))


@pytest.mark.parametrize('masked', [False, 'end', 'middle'])
@pytest.mark.parametrize('scores_at_once', [1, 150, 2**20])  # One head, four of six, and all.
def test_attention_in_bf16(monkeypatch, masked, scores_at_once):
    monkeypatch.setattr(attention, '_SCORES_AT_ONCE', scores_at_once)
    inputs = [torch.randn(3, 2, n, 4).bfloat16().requires_grad_() for n in (5, 7, 7)]
    mask = random_key_mask(3, 7) if masked else torch.ones(3, 7, dtype=torch.bool)
    mask = mask if masked != 'middle' else torch.cat([mask[:, :4], torch.ones(3, 3).bool()], dim=1)
    actual = attention.attend(*inputs, mask if masked else None)
    expected = plain_attention(*(tensor.float() for tensor in inputs), mask).bfloat16()
    assert_same_with_gradients(actual, expected, inputs, atol=0.1)


@given(**SIZES)
def test_attention_without_keys_or_values(batch, heads, rows, length):
    width, mask = 3 * heads, random_key_mask(batch, length)
    shapes = (batch, heads, rows, 3), (batch, length, width), (2 * width, width), (2 * width,)
    query, *rest = inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    key, value = F.linear(*rest).view(batch, length, 2, heads, 3).permute(2, 0, 3, 1, 4)
    actual = attention.attend_unprojected(*inputs, mask)
    assert_same_with_gradients(actual, plain_attention(query, key, value, mask), inputs)


def test_a_hooked_layer_is_still_called():
    stack, calls = Transformer(16, 1, 2, 64), []
    for name in ('norm1', 'fc2'):
        getattr(stack.blocks[0], name).register_forward_hook(lambda *_, n=name: calls.append(n))
    stack(torch.randn(1, 5, 16, requires_grad=True), None, None)
    assert calls == ['norm1', 'fc2']


@given(
    rows=st.integers(1, 50),
    columns=st.integers(1, 30),
    cells=st.integers(1, 12),
    power=st.sampled_from([1, 3, 15]),
    activation=st.sampled_from(['minmax', 'sigmoid', 'relu']),
    tightness=st.sampled_from([0.5, 1.0, 4.0]),
)
def test_no_bound_rules_out_the_best_box(rows, columns, cells, power, activation, tightness):
    maps = 2 * torch.rand(6, cells, cells) ** power - 1
    values = compute_search_grid(maps, (rows, columns), 1, activation).double()
    for grid, (left, top, right, bottom) in zip(
        values, search_exact(values, tightness), strict=True
    ):
        sums = F.pad(grid.cumsum(0).cumsum(1), (1, 0, 1, 0))
        bands = sums[None] - sums[:, None]
        inside = bands[..., None, :] - bands[..., None]
        heights, widths = ((torch.arange(n + 1) - torch.arange(n + 1)[:, None]) for n in grid.shape)
        area = heights.clamp(min=0)[..., None, None] * widths.clamp(min=0)
        scores = (inside / (tightness * area + grid.sum())).masked_fill(area == 0, -1)
        assert scores[top, bottom, left, right] == pytest.approx(scores.max().item(), rel=1e-9)
