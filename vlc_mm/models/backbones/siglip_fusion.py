"""The narrow fusion that `SigLIPEncoder` puts on SigLIP's towers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vlc_mm.models.backbones.narrow_fusion import NarrowFusion, build_zero_linear, convolve_patches
from vlc_mm.models.backbones.staged import Encoding, ImageTokens, TextTokens
from vlc_mm.ops import cosine_affinity

# SigLIP's patch-text cosines spread by about 1/30, and the other inputs by 1.
_COSINE_GAIN = 30
# The output is added to unit vectors, which one update should change only slightly.
_OUTPUT_GAIN = 1 / 8


class SigLIPFusion(NarrowFusion):
    """A `NarrowFusion` that computes a residual, at first zero, for SigLIP's embeddings.

    It also reads SigLIP's zero-shot map: the cosine of the text with each patch. The arguments are
    those of `NarrowFusion`, and the first of the image layers holds SigLIP's patch embeddings.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.own_map = nn.Conv2d(2, self.width, 3, padding=1, padding_mode='replicate')
        self.output = build_zero_linear(self.width, self.stem_width)

    def _embed_image(self, features: Tensor, image: ImageTokens, text: TextTokens | None) -> Tensor:
        patches = super()._embed_image(features, image, text)
        return patches if text is None else patches + self._embed_zero_shot_map(image, text)

    def _embed_zero_shot_map(self, image: ImageTokens, text: TextTokens) -> Tensor:
        """Convolve SigLIP's text-patch cosines, both scaled and standardised, to `(B, P, D)`."""
        vectors = image.states[..., : self.stem_width]
        cosines = cosine_affinity(text.states[:, :1], vectors).mT
        variance, mean = torch.var_mean(cosines, dim=1, keepdim=True, unbiased=False)
        maps = [_COSINE_GAIN * cosines, (cosines - mean) / (variance + 1e-8).sqrt()]
        return convolve_patches(self.own_map, torch.cat(maps, dim=-1), image.grid)

    def forward(self, *args: Any, **kwargs: Any) -> Encoding:
        """Compute the residual, at SigLIP's width. See `StagedBackbone.fuse` for the arguments."""
        fused = super().forward(*args, **kwargs)
        text, patches = self.output(fused.text), self.output(fused.patches)
        return replace(fused, text=_OUTPUT_GAIN * text, patches=_OUTPUT_GAIN * patches)
