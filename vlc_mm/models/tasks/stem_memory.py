"""Runs the image stem once for a photo that occurs several times."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from vlc_mm.models.backbones.staged import ImageTokens, StagedBackbone


class StemMemory:
    """The image stem's output for the most recent photos, up to `max_bytes` between batches."""

    def __init__(self, max_bytes: int = 0) -> None:
        self.max_bytes = max_bytes
        self._states: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._bytes = 0

    def image_stem(
        self, backbone: StagedBackbone, images: Tensor, keys: Sequence[Hashable]
    ) -> ImageTokens:
        """`backbone.image_stem(images)`, where equal `keys` mark equal images."""
        new = {key: row for row, key in enumerate(keys) if key not in self._states}
        if new:
            computed = backbone.image_stem(torch.stack([images[row] for row in new.values()]))
            # A view would keep its whole batch in memory.
            self._states.update(zip(new, map(Tensor.clone, computed.states), strict=True))
            self._bytes += computed.states.nbytes
        states = torch.stack([self._states[key] for key in keys])
        for key in keys:
            self._states.move_to_end(key)
        while self._bytes > self.max_bytes:
            self._bytes -= self._states.popitem(last=False)[1].nbytes
        return ImageTokens(states, None, backbone.grid_of(images.shape[-2:]))
