"""Decoding none, one or many objects, on maps whose objects are known."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from vlc_mm import InputError
from vlc_mm.ops import decode_instances, overlap_targets
from vlc_mm.ops.instances import decode_instance_masks

SIZE, GRID = (384, 384), (24, 24)


def ideal_map(boxes):
    """The training target, as cosines."""
    overlaps = overlap_targets(torch.tensor(boxes, dtype=torch.float).view(-1, 4), SIZE, GRID)
    return 2 * torch.cat([overlaps, torch.zeros(1, *GRID)]).amax(0) - 1


def draw_boxes(rng, count, gap):
    boxes = []
    while len(boxes) < count:
        width, height = rng.uniform(24, 150), rng.uniform(24, 150)
        x, y = rng.uniform(0, 384 - width), rng.uniform(0, 384 - height)
        new = [x, y, x + width, y + height]
        gaps = (max(a[0] - new[2], new[0] - a[2], a[1] - new[3], new[1] - a[3]) for a in boxes)
        if all(distance >= gap for distance in gaps):
            boxes.append(new)
    return boxes


def is_right(found, boxes):
    if len(found) != len(boxes):
        return False
    hits = box_iou(found, torch.tensor(boxes).view(-1, 4)) >= 0.5
    return bool(hits[linear_sum_assignment(hits, maximize=True)].all())


@pytest.mark.parametrize(('gap', 'noise'), [(16, 0), (16, 0.1)])
def test_ideal_maps_give_the_count_and_every_box(gap, noise):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    cases = [draw_boxes(rng, index % 6, gap) for index in range(120)]
    maps = torch.stack([ideal_map(boxes) for boxes in cases])
    maps += noise * torch.randn(maps.shape, generator=generator)
    found = decode_instances(maps, SIZE)
    right = sum(is_right(f.boxes, boxes) for f, boxes in zip(found, cases, strict=True))
    assert right / len(cases) >= 0.95


def test_boxes_are_in_pixels_and_scores_are_probabilities():
    affinity = -torch.ones(2, 12, 24)
    affinity[0, 1:4, 2:10], affinity[0, 6:11, 14:20] = 0.5, 1
    (boxes, scores), empty = decode_instances(affinity * 3, (96, 384), step=1)
    torch.testing.assert_close(scores, torch.tensor([6.0, 3.0]).sigmoid())
    expected = torch.tensor([[224.0, 48, 320, 88], [32, 8, 160, 32]])
    torch.testing.assert_close(boxes, expected, atol=3, rtol=0)
    assert (empty.boxes.shape, empty.scores.shape) == ((0, 4), (0,))
    assert decode_instances(affinity[:0], (96, 384)) == []


def test_a_valley_divides_touching_objects():
    affinity = -torch.ones(1, 24, 24)
    affinity[0, 4:12, 2:20], affinity[0, 4:12, 10:12] = 1, 0.1
    [divided], [joined] = (decode_instances(affinity, SIZE, valley=v) for v in (0.8, 0.5))
    assert is_right(divided.boxes, [[32.0, 64, 176, 192], [176, 64, 320, 192]])
    assert is_right(joined.boxes, [[32.0, 64, 320, 192]])


@given(seed=st.integers(0, 10**6), min_score=st.floats(0, 1), max_boxes=st.integers(1, 4))
def test_the_limits_only_filter_and_a_batch_changes_nothing(seed, min_score, max_boxes):
    maps = 4 * torch.rand(2, 5, 7, generator=torch.Generator().manual_seed(seed)) ** 3 - 2
    everything = decode_instances(maps, (40, 56), 0)[1]
    [some] = decode_instances(maps[1:], (40, 56), min_score, max_boxes)
    assert everything.scores.tolist() == sorted(everything.scores.tolist(), reverse=True)
    kept = everything.scores >= min_score
    assert some.boxes.tolist() == everything.boxes[kept][:max_boxes].tolist()
    assert (everything.boxes[:, 2:] > everything.boxes[:, :2]).all()


def test_each_mask_covers_its_own_object():
    affinity = ideal_map([[32, 32, 96, 192], [32, 128, 192, 192], [128, 32, 192, 80]])
    boxes = torch.tensor([[32.0, 32, 192, 192], [128, 32, 192, 80]])
    corner, inner = decode_instance_masks(affinity, boxes, SIZE)
    expected = torch.zeros(2, *SIZE, dtype=torch.bool)
    expected[0, 32:192, 32:96] = expected[0, 128:192, 32:192] = expected[1, 32:80, 128:192] = True
    for mask, truth in zip((corner, inner), expected, strict=True):
        assert (mask & truth).sum() / (mask | truth).sum() > 0.95
    assert decode_instance_masks(affinity, boxes[:0], SIZE).shape == (0, *SIZE)


@pytest.mark.parametrize(
    'option', [dict(min_score=50), dict(max_boxes=0), dict(valley=1), dict(step=0)]
)
def test_a_wrong_option_is_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        decode_instances(torch.zeros(1, 2, 2), SIZE, **option)
