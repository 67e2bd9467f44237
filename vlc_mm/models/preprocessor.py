"""Moves a batch of images to the device and normalises it."""

from collections.abc import Sequence

import torch
from mmpretrain.models import MultiModalDataPreprocessor
from mmpretrain.registry import MODELS


@MODELS.register_module()
class VLCDataPreprocessor(MultiModalDataPreprocessor):
    """MMPretrain's preprocessor with MAE's statistics, for BGR images of one size.

    Data samples stay on the host, where the models build masks and targets without waiting for
    the device.
    """

    def __init__(
        self,
        mean: Sequence[float] = (123.675, 116.28, 103.53),
        std: Sequence[float] = (58.395, 57.12, 57.375),
        to_rgb: bool = True,
    ) -> None:
        super().__init__(mean=mean, std=std, to_rgb=to_rgb)
        self._non_blocking = True

    def forward(self, data: dict, training: bool = False) -> dict:
        images = data['inputs']
        if not isinstance(images, torch.Tensor):
            images = torch.stack(images)
        batch = super().forward({'inputs': images}, training)
        return {**batch, 'data_samples': data.get('data_samples')}
