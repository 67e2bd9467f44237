"""Time the scoring of pairs with and without `attend_unprojected`, for several fusion depths.

The stems are computed once for many pairs, so only the fused blocks of VLC-Base are timed.
"""

import time
from collections.abc import Callable
from statistics import quantiles
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.models.backbones import transformer
from vlc_mm.models.backbones.encoder import ARCHITECTURES
from vlc_mm.ops.attention import attend, attend_unprojected, split_heads

PAIRS = 4
TOKENS = 576 + 15  # The patches at 384 pixels, and a caption.
ROUNDS = 7


def attend_projected(
    query: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor, key_mask: Tensor | None
) -> Tensor:
    """Compute the keys and values of every token, and attend to them as usual."""
    key, value = F.linear(inputs, weight, bias).chunk(2, dim=-1)
    heads = query.shape[1]
    return attend(query, split_heads(key, heads), split_heads(value, heads), key_mask)


@torch.no_grad()
def time_scoring(stack: transformer.Transformer, fusion_depth: int, attention: Callable) -> float:
    """Return the CPU seconds that the last blocks take to compute [CLS] alone."""
    states = torch.randn(PAIRS, TOKENS, ARCHITECTURES['base']['width'])
    cls_rows = torch.zeros(PAIRS, 1, dtype=torch.long)
    with patch.object(transformer, 'attend_unprojected', attention):
        start = time.process_time()
        stack(states, None, cls_rows, first_block=len(stack.blocks) - fusion_depth)
        return time.process_time() - start


def main() -> None:
    """Print the speed-up at each depth, as the median and the quartiles of interleaved rounds."""
    torch.set_num_threads(1)
    stack = transformer.Transformer(**ARCHITECTURES['base'], with_cp=False)
    for depth in (1, 2, 4):
        ratios = [
            time_scoring(stack, depth, attend_projected)
            / time_scoring(stack, depth, attend_unprojected)
            for _ in range(ROUNDS)
        ]
        low, median, high = quantiles(ratios)
        print(f'fusion_depth={depth}: {median:.2f} times as fast ({low:.2f} to {high:.2f})')


if __name__ == '__main__':
    main()
