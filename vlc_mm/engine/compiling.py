"""Implements `compile=True` by compiling only the transformer blocks, which share a few graphs.

MMEngine would compile the whole step, whose tokenising and masking break the graph and change its
shapes with every batch.
"""

from typing import Any

import torch
from torch import nn

from vlc_mm.models.backbones.transformer import Block

# Pretraining and its validation need about 15. Past torch's limit of 8, the rest runs uncompiled.
_MAX_GRAPHS = 64


def compile_blocks(model: nn.Module, **options: Any) -> bool:
    """Compile each block in place with `torch.compile(**options)`. Return whether there was any."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    for block in blocks:
        block.compile(**{'dynamic': True, **options})
    settings = torch._dynamo.config
    settings.cache_size_limit = max(settings.cache_size_limit, _MAX_GRAPHS)
    if blocks:
        # DDP would cut each block's graph at its buckets. It already overlaps between the blocks.
        settings.optimize_ddp = False
    return bool(blocks)
