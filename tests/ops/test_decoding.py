"""Box and mask decoding, against simple reference implementations and on known boxes."""

import itertools
import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from vlc_mm import InputError
from vlc_mm.ops import decode_boxes, decode_masks, exact_search, overlap_targets


def plain_values(cosines, rows, columns, trimmed=True):
    """Bilinear interpolation by Pillow, the sigmoid, then all above the noise stretched."""
    resized = Image.fromarray(cosines.numpy()).resize((columns, rows), Image.Resampling.BILINEAR)
    values = 1 / (1 + np.exp(-2 * np.asarray(resized, dtype=np.float64)))
    noise = 2 * (np.sort(values, None)[values.size // 4] - values.min())
    floor = values.min() + trimmed * min(noise, 0.3 * np.ptp(values))
    return np.maximum(values - floor, 0) / (values.max() - floor)


def criterion(values, x, y, w, h, tightness):
    """Equation 10."""
    inside = values[y : y + h, x : x + w].sum()
    return inside / (tightness * w * h + values.sum() - inside)


def plain_push(values, order, tightness):
    """Algorithm 1, in cells."""
    box, failures = (0, 0, values.shape[1], values.shape[0]), 0
    for edge in itertools.cycle(order):
        x, y, w, h = box
        pushed = {
            'T': (x, y + 1, w, h - 1),
            'B': (x, y, w, h - 1),
            'R': (x, y, w - 1, h),
            'L': (x + 1, y, w - 1, h),
        }[edge]
        if min(pushed[2:]) > 0 and (
            criterion(values, *pushed, tightness) > criterion(values, *box, tightness)
        ):
            box, failures = pushed, 0
        elif (failures := failures + 1) == 4:
            return [x, y, x + w, y + h]


def random_maps(seed, rows, columns):
    noise = torch.rand(3, rows, columns, generator=torch.Generator().manual_seed(seed))
    return 2 * noise**3 - 1


SHAPES = dict(seed=st.integers(0, 10**6), rows=st.integers(2, 5), columns=st.integers(1, 5))
TIGHTNESS = st.sampled_from([0.7, 1.0, 2.0])


@given(**SHAPES, order=st.permutations('TLBR'), step=st.sampled_from([2, 4]), tightness=TIGHTNESS)
def test_push_equals_the_plain_loop(seed, rows, columns, order, step, tightness):
    maps, size = random_maps(seed, rows, columns), (rows * 16, columns * 16)
    boxes = decode_boxes(maps, size, 'push', step=step, order=''.join(order), tightness=tightness)
    values = [plain_values(m, size[0] // step, size[1] // step) for m in maps]
    assert (boxes / step).tolist() == [plain_push(v, order, tightness) for v in values]


@given(**SHAPES, tightness=TIGHTNESS)
def test_exact_equals_brute_force(seed, rows, columns, tightness):
    maps = random_maps(seed, rows, columns)
    boxes = decode_boxes(maps, (rows * 8, columns * 8), 'exact', tightness=tightness) / 4
    for cosines, (left, top, right, bottom) in zip(maps, boxes.int().tolist(), strict=True):
        values = plain_values(cosines, rows * 2, columns * 2)
        best = max(
            criterion(values, x, y, x2 - x, y2 - y, tightness)
            for x, x2 in itertools.combinations(range(columns * 2 + 1), 2)
            for y, y2 in itertools.combinations(range(rows * 2 + 1), 2)
        )
        found = criterion(values, left, top, right - left, bottom - top, tightness)
        assert found == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize(('rows', 'columns'), [(4, 6), (20, 5)])
def test_of_equal_boxes_exact_takes_the_first(rows, columns):
    noise = torch.rand(30, rows, columns, generator=torch.Generator().manual_seed(0))
    maps = (noise <= noise.flatten(1).kthvalue(4).values[:, None, None]).float()
    found = decode_boxes(maps, (rows, columns), step=1, tightness=4, activation='relu')
    ties = 0
    for values, box in zip(maps.int().numpy(), found.tolist(), strict=True):
        scores = {
            (x, y, x2, y2): Fraction(int(values[y:y2, x:x2].sum()), (x2 - x) * (y2 - y) + 1)
            for y, y2 in itertools.combinations(range(rows + 1), 2)
            for x2 in range(1, columns + 1)
            for x in reversed(range(x2))
        }
        assert tuple(box) == max(scores, key=scores.get)
        ties += [*scores.values()].count(max(scores.values())) > 1
    assert ties >= 5


def test_exact_is_the_same_in_small_chunks(monkeypatch):
    maps = random_maps(0, 6, 9)
    whole = decode_boxes(maps, (96, 144))
    monkeypatch.setattr(exact_search, '_CHUNK_ELEMENTS', 500)
    assert torch.equal(decode_boxes(maps, (96, 144)), whole)


def ideal_ious(boxes):
    maps = 2 * overlap_targets(boxes, (384, 384), (24, 24)) - 1
    return box_iou(decode_boxes(maps, (384, 384), 'exact'), boxes).diag()


def test_small_boxes_on_ideal_maps():
    sizes = 16 + 32 * torch.rand(300, 2)
    origins = torch.rand(300, 2) * (384 - sizes)
    accuracy = (ideal_ious(torch.cat([origins, origins + sizes], 1)) >= 0.5).float().mean()
    print(f'accuracy on 300 small boxes: {accuracy:.3f}')
    assert accuracy >= 0.95


@pytest.mark.parametrize(('contrast', 'noise'), [(1.0, 0.2), (0.8, 0.1), (0.5, 0.1)])
def test_boxes_of_any_shape_on_noisy_maps(contrast, noise):
    sizes = 28 * (150 / 28) ** torch.rand(200, 2)
    origins = torch.rand(200, 2) * (384 - sizes)
    boxes = torch.cat([origins, origins + sizes], 1)
    ideal = contrast * (2 * overlap_targets(boxes, (384, 384), (24, 24)) - 1)
    maps = (ideal + noise * torch.randn_like(ideal)).clamp(-1, 1)
    found, by_minmax = (
        (box_iou(decode_boxes(maps, (384, 384), **options), boxes).diag() >= 0.5).float().mean()
        for options in ({}, dict(activation='minmax'))
    )
    print(f'accuracy on 200 noisy maps: {found:.3f}, and {by_minmax:.3f} with minmax')
    assert found >= 0.95
    assert found > by_minmax


def test_real_boxes_on_ideal_maps(real_data):
    root, boxes = real_data / 'refcoco-mini', set()
    for split in ('train', 'val'):
        for row in map(json.loads, (root / f'{split}.jsonl').read_text().splitlines()):
            (x, y, w, h), (width, height) = row['bbox'], Image.open(root / row['image']).size
            boxes.add((x / width, y / height, (x + w) / width, (y + h) / height))
    mean_iou = ideal_ious(384 * torch.tensor(sorted(boxes))).mean()
    print(f'mean IoU on {len(boxes)} real boxes: {mean_iou:.3f}')
    assert mean_iou >= 0.95


@pytest.mark.parametrize('method', ['push', 'exact'])
def test_edge_cases(method):
    flat = torch.tensor([-1.0, -0.3, 0.7]).view(3, 1, 1).expand(3, 5, 7)
    assert decode_boxes(flat, (101, 203), method).tolist() == [[0, 0, 203, 101]] * 3
    assert decode_boxes(flat[:0], (101, 203), method).shape == (0, 4)
    corner = -torch.ones(1, 4, 8, dtype=torch.bfloat16)
    corner[0, 2:, 4:] = 1
    assert decode_boxes(corner, (64, 128), method).tolist() == [[64, 32, 128, 64]]


def test_a_raised_background_does_not_swell_a_small_box():
    box = torch.tensor([[160.0, 96, 208, 144]])
    unsure = 0.3 * overlap_targets(box, (384, 384), (24, 24)) - 0.6
    assert box_iou(decode_boxes(unsure, (384, 384)), box) > 0.9
    assert box_iou(decode_boxes(unsure, (384, 384), activation='sigmoid'), box) < 0.1


def test_masks_are_thresholded_interpolations():
    maps = random_maps(1, 4, 5)
    for cosines, mask in zip(maps, decode_masks(maps, (37, 50), 0.3), strict=True):
        assert np.array_equal(mask.numpy(), plain_values(cosines, 37, 50, trimmed=False) > 0.3)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(method='greedy'), "'exact' or 'push'"),
        (dict(order='TTLB'), 'each of T, L, B and R'),
        (dict(step=0), 'positive'),
        (dict(activation='tanh'), 'minmax'),
        (dict(image_size=(0, 5)), 'height, width'),
        (dict(affinity=torch.zeros(4, 4)), 'N, rows, columns'),
        (dict(affinity=torch.full((1, 2, 2), torch.nan)), 'NaN'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        decode_boxes(**{'affinity': torch.zeros(1, 2, 2), 'image_size': (8, 8), **options})
