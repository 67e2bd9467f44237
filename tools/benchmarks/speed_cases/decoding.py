"""Decoding boxes from heat maps: our batched search against a Python loop."""

from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional as F

from speed_cases.inputs import Setup
from speed_cases.measuring import Candidate
from vlc_mm.ops import decode_boxes, overlap_targets

_STEP = 4
_MOVES = ((0, 1, 0, 0), (1, 0, 0, 0), (0, 0, 0, -1), (0, 0, -1, 0))


def make_noisy_maps(setup: Setup, count: int) -> Tensor:
    """Make `(count, h, w)` heat maps, each with an object, a weaker distractor and noise.

    An object's sides are 0.1 to 0.6 of the image's.
    """
    generator = torch.Generator().manual_seed(0)
    grid = (setup.image_size // 16, setup.image_size // 16)
    sizes = 0.1 + 0.5 * torch.rand(2 * count, 2, generator=generator)
    corners = torch.rand(2 * count, 2, generator=generator) * (1 - sizes)
    target, distractor = overlap_targets(
        torch.cat([corners, corners + sizes], 1), (1, 1), grid
    ).chunk(2)
    noise = 0.1 * torch.randn(count, *grid, generator=generator)
    return (1.4 * torch.maximum(target, 0.5 * distractor) - 0.8 + noise).to(setup.device)


def _reference_push(cosines: Tensor, cells: int) -> list[int]:
    """Run the paper's PUSH search on one map, and return its box as xyxy in pixels."""
    values = torch.sigmoid(2 * F.interpolate(cosines[None, None], cells, mode='bilinear')[0, 0])
    values = ((values - values.min()) / (values.max() - values.min())).double()

    def criterion(left: int, top: int, right: int, bottom: int) -> float:
        inside = values[top:bottom, left:right].sum().item()
        return inside / ((right - left) * (bottom - top) + values.sum().item() - inside)

    box = [0, 0, cells, cells]
    best, failures = criterion(*box), 0
    moves = cycle(_MOVES)
    while failures < 4:
        pushed = [edge + move for edge, move in zip(box, next(moves), strict=True)]
        if (score := criterion(*pushed)) > best:
            box, best, failures = pushed, score, 0
        else:
            failures += 1
    return [_STEP * edge for edge in box]


def make_ours(setup: Setup, method: str, count: int) -> Candidate:
    """Decode `count` maps with `decode_boxes`, by the method 'push' or 'exact'."""
    maps, size = make_noisy_maps(setup, count), (setup.image_size, setup.image_size)
    # The baseline's activation, so that both find the same boxes.
    return Candidate(lambda _: decode_boxes(maps, size, method, activation='minmax').tolist())


def make_baseline(setup: Setup, count: int) -> Candidate:
    """Decode `count` maps in a Python loop, after checking that it finds the same boxes as ours.

    It runs on the CPU, where its many small sums cost least.
    """
    maps = make_noisy_maps(setup, count)
    baseline = Candidate(
        lambda _: [_reference_push(heat_map, setup.image_size // _STEP) for heat_map in maps.cpu()]
    )
    torch.testing.assert_close(
        make_ours(setup, 'push', count).run(0), baseline.run(0), check_dtype=False
    )
    return baseline
