"""An in-memory cache, so that `VLCTask.forward` runs the image stem once for a repeated image."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from vlc_mm.models.backbones.staged import ImageTokens, StagedBackbone


class StemLRUCache:
    """The image stem's output for the most recently used images.

    Args:
        max_bytes: How much to keep between calls. With 0, only repeats within a batch are saved.
    """

    def __init__(self, max_bytes: int = 0) -> None:
        self.max_bytes = max_bytes
        self._states: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._bytes = 0

    def run(
        self, backbone: StagedBackbone, images: Tensor, keys: Sequence[Hashable]
    ) -> ImageTokens:
        """Return `backbone.image_stem(images)`, computing only what is not cached.

        Args:
            backbone: Its weights must be the same in every call.
            images: Normalized RGB `(B, 3, H, W)`, without padding.
            keys: One key for each image. Equal keys mean equal images.
        """
        missing = {key: images[row] for row, key in enumerate(keys) if key not in self._states}
        if missing:
            computed = backbone.image_stem(torch.stack(list(missing.values()))).states
            # A view would keep its whole batch in memory.
            self._states.update(zip(missing, map(Tensor.clone, computed), strict=True))
            self._bytes += computed.nbytes
        states = torch.stack([self._states[key] for key in keys])
        for key in keys:
            self._states.move_to_end(key)
        while self._bytes > self.max_bytes:
            self._bytes -= self._states.popitem(last=False)[1].nbytes
        return ImageTokens(states, None, backbone.grid_of(images.shape[-2:]))
