"""Moves a batch of images to the device and normalises it."""

import hashlib
from collections.abc import Sequence

import torch
from mmpretrain.models import MultiModalDataPreprocessor
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.models.backbones.staged import ImageTokens


def _stacked(images: Sequence[Tensor], samples: Sequence[DataSample]) -> Tensor:
    """Images of unequal sizes are padded, and each sample notes its `unpadded_shapes`."""
    shapes = [tuple(image.shape[-2:]) for image in images]
    if len(set(shapes)) == 1 or not samples:
        return torch.stack(list(images))
    each = len(images) // len(samples)
    for index, sample in enumerate(samples):
        sample.set_metainfo({'unpadded_shapes': shapes[index * each : (index + 1) * each]})
    height, width = map(max, zip(*shapes, strict=True))
    return torch.stack([F.pad(i, (0, width - i.shape[2], 0, height - i.shape[1])) for i in images])


def _image_key(image: Tensor) -> tuple:
    pixels = image.detach().cpu().contiguous().view(torch.uint8).numpy()
    return image.shape, hashlib.sha256(pixels.data).digest()


def _repeats_a_photo(samples: Sequence[DataSample]) -> bool:
    return len({str(sample.get('img_path')) for sample in samples}) < len(samples)


@MODELS.register_module()
class VLCDataPreprocessor(MultiModalDataPreprocessor):
    """MMPretrain's preprocessor with MAE's statistics, for BGR images.

    Data samples stay on the host, where the models build masks and targets without waiting for
    the device. A batch with cached `features` in place of `inputs` becomes `ImageTokens`.

    Attributes:
        identifies_images: Also return `image_keys`, which are equal where the pixels are.
    """

    identifies_images = False

    def __init__(
        self,
        mean: Sequence[float] = (123.675, 116.28, 103.53),
        std: Sequence[float] = (58.395, 57.12, 57.375),
        to_rgb: bool = True,
    ) -> None:
        super().__init__(mean=mean, std=std, to_rgb=to_rgb)
        self._non_blocking = True

    def forward(self, data: dict, training: bool = False) -> dict:
        if 'features' in data:
            return self._cached(data['features'], data['data_samples'])
        images, samples = data['inputs'], data.get('data_samples')
        # Collation makes samples of two images into two batches.
        paired = not isinstance(images, Tensor) and (
            not isinstance(images[0], Tensor) or images[0].ndim == 4
        )
        if paired:
            images = [image for pair in zip(*images, strict=True) for image in pair]
        if not isinstance(images, Tensor):
            images = _stacked(images, samples or ())
        batch: dict = {'data_samples': samples}
        # Augmented photos are seldom equal, so in training it pays to look at the paths first.
        identifies = self.identifies_images and not paired
        if identifies and samples and (not training or _repeats_a_photo(samples)):
            batch['image_keys'] = [_image_key(image) for image in images]
        images = super().forward({'inputs': images}, training)['images']
        if paired:
            images = images.unflatten(0, (-1, len(data['inputs'])))
        return {'images': images, **batch}

    def _cached(self, features: Tensor | list[Tensor], samples: Sequence[DataSample]) -> dict:
        states = features if isinstance(features, Tensor) else torch.stack(features)
        states = states.to(self.device, non_blocking=True).to(self.mean.dtype)
        return {'images': ImageTokens(states, None, samples[0].patch_grid), 'data_samples': samples}
