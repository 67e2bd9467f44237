"""The small tensor functions: affinities, masking, position tables and zoom windows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vlc_mm.ops import cosine_affinity, overlap_targets
from vlc_mm.ops.masking import choose_tokens, corrupt_tokens, split_patches
from vlc_mm.ops.patches import resize_positions
from vlc_mm.ops.zoom import compute_zoom_windows, crop_windows


def edges(limit):
    return st.lists(st.integers(0, limit), min_size=2, max_size=2, unique=True).map(sorted)


@given(x=edges(40), y=edges(24))
def test_overlaps_count_pixels(x, y):
    pixels = torch.zeros(1, 24, 40)
    pixels[:, y[0] : y[1], x[0] : x[1]] = 1
    box = torch.tensor([[x[0], y[0], x[1], y[1]]], dtype=torch.float32)
    expected = torch.nn.functional.avg_pool2d(pixels, 8)
    torch.testing.assert_close(overlap_targets(box, (24, 40), (3, 5)), expected)


def test_cosines_stay_fp32_and_finite_in_half_precision():
    tokens, patches = 300 * torch.randn(2, 3, 64).half(), 300 * torch.randn(2, 5, 64).half()
    with torch.autocast('cpu', torch.bfloat16):
        affinity = cosine_affinity(tokens, patches)
    expected = torch.cosine_similarity(tokens.float()[:, :, None], patches.float()[:, None], dim=-1)
    torch.testing.assert_close(affinity, expected)


def test_sixty_percent_of_patches_are_hidden_uniformly():
    visible, hidden = split_patches(torch.rand(2000, 576), 0.6)
    assert (visible.shape[1], hidden.shape[1]) == (230, 346)
    assert (torch.cat([visible, hidden], 1).sort().values == torch.arange(576)).all()
    assert (hidden.flatten().bincount() / 2000 - 0.6).abs().max() < 0.05


@pytest.mark.parametrize('whole_word', [False, True])
def test_fifteen_percent_of_tokens_are_chosen(whole_word):
    words = torch.tensor([-1, 0, 1, 1, 1, 2, -1, -1]).expand(20_000, -1)
    chosen = choose_tokens(torch.rand(20_000, 40), words, 0.15, whole_word)
    expected = 0.15 * (words[0] >= 0)
    torch.testing.assert_close(chosen.float().mean(0), expected, atol=0.01, rtol=0)
    assert not chosen[words < 0].any()
    assert torch.equal(chosen[:, 2], chosen[:, 4]) == whole_word


def test_berts_replacement_rule():
    ids = torch.full((20_000, 2), 5000)
    chosen = torch.tensor([True, False]).expand(20_000, -1)
    result, untouched = corrupt_tokens(ids, chosen, torch.rand(20_000, 2), 9999, 100, 0.8).T
    outcomes = [(result == 9999), (result < 100), (result == 5000)]
    assert [s.float().mean().item() for s in outcomes] == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert len(result[result < 100].unique()) == 100
    assert (untouched == 5000).all()


def test_resized_positions_keep_their_axes():
    row, column = torch.meshgrid(torch.arange(8.0), torch.arange(8.0), indexing='ij')
    resized = resize_positions(torch.stack([row, column], -1), (16, 4))
    torch.testing.assert_close(resized[7, :, 0], torch.full((4,), 3.25), atol=0.06, rtol=0)
    torch.testing.assert_close(resized[:, 2, 1], torch.full((16,), 4.5))


def test_zoom_windows_stay_inside_and_crop_what_they_name():
    boxes = torch.tensor([[0.0, 0.8, 0.1, 1.0], [0.1, 0.1, 0.9, 0.3]])
    expected = torch.tensor([[0.0, 0.6, 0.4, 1.0], [0, 0, 1, 1]])
    torch.testing.assert_close(compute_zoom_windows(boxes, 2), expected)
    image = torch.rand(1, 3, 16, 24)
    crop = crop_windows(image, torch.tensor([[0.5, 0.25, 1.0, 0.75]]))
    plain = torch.nn.functional.interpolate(image[..., 4:12, 12:], scale_factor=2, mode='bilinear')
    torch.testing.assert_close(crop[..., 1:-1, 1:], plain[..., 1:-1, 1:])
