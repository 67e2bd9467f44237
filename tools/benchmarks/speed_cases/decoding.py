"""From affinity maps to boxes."""

from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional as F

from speed_cases.inputs import Setup
from speed_cases.measuring import Side
from vlc_mm.ops import decode_boxes, overlap_targets

_STEP = 4
_MOVES = ((0, 1, 0, 0), (1, 0, 0, 0), (0, 0, 0, -1), (0, 0, -1, 0))


def noisy_maps(setup: Setup, count: int) -> Tensor:
    """Each has an object of a tenth to six tenths of a side, a weaker rival, and noise."""
    random, grid = torch.Generator().manual_seed(0), (setup.side // 16,) * 2
    sizes = 0.1 + 0.5 * torch.rand(2 * count, 2, generator=random)
    corners = torch.rand(2 * count, 2, generator=random) * (1 - sizes)
    target, rival = overlap_targets(torch.cat([corners, corners + sizes], 1), (1, 1), grid).chunk(2)
    noise = 0.1 * torch.randn(count, *grid, generator=random)
    return (1.4 * torch.maximum(target, 0.5 * rival) - 0.8 + noise).to(setup.device)


def _plain_push(cosines: Tensor, cells: int) -> list[int]:
    values = torch.sigmoid(2 * F.interpolate(cosines[None, None], cells, mode='bilinear')[0, 0])
    values = ((values - values.min()) / (values.max() - values.min())).double()

    def criterion(left: int, top: int, right: int, bottom: int) -> float:
        inside = values[top:bottom, left:right].sum().item()
        return inside / ((right - left) * (bottom - top) + values.sum().item() - inside)

    box, failures, moves = [0, 0, cells, cells], 0, cycle(_MOVES)
    best = criterion(*box)
    while failures < 4:
        pushed = [edge + move for edge, move in zip(box, next(moves), strict=True)]
        if (score := criterion(*pushed)) > best:
            box, best, failures = pushed, score, 0
        else:
            failures += 1
    return [_STEP * edge for edge in box]


def ours(setup: Setup, method: str, count: int) -> Side:
    maps, size = noisy_maps(setup, count), (setup.side, setup.side)
    # The baseline's activation, so that both find the same boxes.
    return Side(lambda _: decode_boxes(maps, size, method, activation='minmax').tolist())


def baseline(setup: Setup, count: int) -> Side:
    """On the host, where its many small sums cost least."""
    maps = noisy_maps(setup, count)
    side = Side(lambda _: [_plain_push(each, setup.side // _STEP) for each in maps.cpu()])
    torch.testing.assert_close(ours(setup, 'push', count).run(0), side.run(0), check_dtype=False)
    return side
