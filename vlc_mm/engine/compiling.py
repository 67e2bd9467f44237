"""`compile=True` for VLC: the transformer's blocks alone, which all share a few graphs.

MMEngine would compile the whole step, whose tokenising and masking break the graph and change its
shapes with every batch.
"""

from typing import Any

import torch
from torch import nn

from vlc_mm.models.backbones.transformer import Block

# Pretraining and its validation need about 15. Past torch's limit of 8, the rest runs uncompiled.
_MOST_GRAPHS = 64


def compile_blocks(model: nn.Module, **options: Any) -> bool:
    """`options` are `torch.compile`'s. Returns whether `model` has any block."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    for block in blocks:
        block.compile(**{'dynamic': True, **options})
    limits = torch._dynamo.config
    limits.cache_size_limit = max(limits.cache_size_limit, _MOST_GRAPHS)
    return bool(blocks)
