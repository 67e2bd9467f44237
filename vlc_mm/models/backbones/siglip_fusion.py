"""The narrow fusion that `SigLIPEncoder` puts on SigLIP's towers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vlc_mm.models.backbones.narrow_fusion import NarrowFusion, as_planes, zero_linear
from vlc_mm.models.backbones.staged import Encoding, ImageTokens, TextTokens
from vlc_mm.ops import cosine_affinity

# SigLIP's patch-text cosines spread by about 1/30, and the other inputs by 1.
_COSINE_GAIN = 30
# A step of the output layer should move a unit vector by little.
_OUTPUT_GAIN = 1 / 8


class SigLIPFusion(NarrowFusion):
    """Reads SigLIP's own map too, and computes what to add to its vectors. That starts at zero.

    It takes the arguments of `NarrowFusion`. The first image layer holds SigLIP's patch vectors.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.own_map = nn.Conv2d(2, self.width, 3, padding=1, padding_mode='replicate')
        self.output = zero_linear(self.width, self.stem_width)

    def _embed_image(self, features: Tensor, image: ImageTokens, text: TextTokens | None) -> Tensor:
        patches = super()._embed_image(features, image, text)
        return patches if text is None else patches + self._own_map_features(image, text)

    def _own_map_features(self, image: ImageTokens, text: TextTokens) -> Tensor:
        """A 3 x 3 convolution of SigLIP's own cosines, as they are and standardised."""
        vectors = image.states[..., : self.stem_width]
        cosines = cosine_affinity(text.states[:, :1], vectors).mT
        variance, mean = torch.var_mean(cosines, dim=1, keepdim=True, unbiased=False)
        maps = [_COSINE_GAIN * cosines, (cosines - mean) / (variance + 1e-8).sqrt()]
        return self.own_map(as_planes(torch.cat(maps, dim=-1), image.grid)).flatten(2).mT

    def forward(
        self,
        image: ImageTokens | None,
        text: TextTokens | None,
        output_rows: Tensor | None,
        read_patches: bool,
    ) -> Encoding:
        """Takes the arguments of `StagedBackbone.fuse`."""
        fused = super().forward(image, text, output_rows, read_patches)
        return replace(
            fused,
            text=_OUTPUT_GAIN * self.output(fused.text),
            patches=_OUTPUT_GAIN * self.output(fused.patches),
        )
