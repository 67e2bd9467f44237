"""The data preprocessor, which turns a loader's batch into a model's normalized input."""

import hashlib
from collections.abc import Sequence

import torch
from mmpretrain.models import MultiModalDataPreprocessor
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.models.backbones.staged import ImageTokens
from vlc_mm.ops.transfer import to_device


def _stack_images(images: Sequence[Tensor], samples: Sequence[DataSample]) -> Tensor:
    """Stack images `(3, H, W)`, padding them at the right and the bottom if their sizes differ.

    If they do, each sample gets the (height, width) of its images as `unpadded_shapes`.
    """
    shapes = [tuple(image.shape[-2:]) for image in images]
    if len(set(shapes)) == 1 or not samples:
        return torch.stack(list(images))
    per_sample = len(images) // len(samples)
    for index, sample in enumerate(samples):
        start = index * per_sample
        sample.set_metainfo({'unpadded_shapes': shapes[start : start + per_sample]})
    height, width = map(max, zip(*shapes, strict=True))
    return torch.stack([F.pad(i, (0, width - i.shape[2], 0, height - i.shape[1])) for i in images])


def _hash_image(image: Tensor) -> tuple:
    pixels = image.detach().cpu().contiguous().view(torch.uint8).numpy()
    return image.shape, hashlib.sha256(pixels.data).digest()


def _has_repeated_path(samples: Sequence[DataSample]) -> bool:
    return len({str(sample.get('img_path')) for sample in samples}) < len(samples)


@MODELS.register_module()
class VLCDataPreprocessor(MultiModalDataPreprocessor):
    """Stacks and normalizes a batch of BGR images. The default statistics are ImageNet's.

    Data samples stay on the CPU, where the models build masks and targets without waiting for the
    device.

    Args:
        mean: The mean of each channel, from 0 to 255. The channels are in RGB order if `to_rgb` is
            set.
        std: The standard deviation of each channel, in the same units and order.
        to_rgb: Convert from BGR to RGB.

    Attributes:
        hash_images: Whether to hash the images, so that a task can run its image stem only once for
            identical images. Tasks set it if their backbone uses late fusion.
    """

    hash_images = False

    def __init__(
        self,
        mean: Sequence[float] = (123.675, 116.28, 103.53),
        std: Sequence[float] = (58.395, 57.12, 57.375),
        to_rgb: bool = True,
    ) -> None:
        super().__init__(mean=mean, std=std, to_rgb=to_rgb)
        self._non_blocking = True

    def forward(self, data: dict, training: bool = False) -> dict:
        """Stack a batch's images, move them to the device and normalize them.

        Args:
            data: A collated batch, with `data_samples` and either the images as `inputs`, or the
                image stem's cached output as `features`.
            training: Whether the batch is for training.

        Returns:
            A dict with `data_samples` and `images`. The images are `(B, 3, H, W)`, or
            `(B, 2, 3, H, W)` for samples of two images, or `ImageTokens` for cached features. If
            the images were hashed, the dict also has `image_keys`. Identical images have equal
            keys.
        """
        if 'features' in data:
            return self._wrap_features(data['features'], data['data_samples'])
        images, samples = data['inputs'], data.get('data_samples')
        # Collation makes samples of two images into two batches.
        is_stacked = isinstance(images, Tensor)
        paired = not is_stacked and (not isinstance(images[0], Tensor) or images[0].ndim == 4)
        if paired:
            images = [image for pair in zip(*images, strict=True) for image in pair]
        if not is_stacked:
            images = _stack_images(images, samples or ())
        batch: dict = {'data_samples': samples}
        # Augmented images are seldom equal, so training hashes them only if a path repeats.
        may_hash = self.hash_images and not paired
        if may_hash and samples and (not training or _has_repeated_path(samples)):
            batch['image_keys'] = [_hash_image(image) for image in images]
        if not is_stacked:  # Stacking has lost the loader's pinned memory.
            images = to_device(images, self.device)
        images = super().forward({'inputs': images}, training)['images']
        if paired:
            images = images.unflatten(0, (-1, len(data['inputs'])))
        return {'images': images, **batch}

    def _wrap_features(self, features: Tensor | list[Tensor], samples: list[DataSample]) -> dict:
        states = features if isinstance(features, Tensor) else torch.stack(features)
        states = states.to(self.device, non_blocking=True).to(self.mean.dtype)
        return {'images': ImageTokens(states, None, samples[0].patch_grid), 'data_samples': samples}
