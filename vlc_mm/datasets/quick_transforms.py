"""Faster versions of the MMPretrain transforms that cost a data loader the most time.

They take the same arguments as MMPretrain's, and choose the same crops and operations. Most color
transforms also give identical pixels. They compute the result for each of the 256 values once, and
apply it as a lookup table.
"""

from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmpretrain.datasets import (
    AutoContrast,
    Brightness,
    Contrast,
    Equalize,
    PackInputs,
    RandAugment,
    RandomErasing,
    RandomResizedCrop,
    ResizeEdge,
    Sharpness,
    Solarize,
    SolarizeAdd,
)
from mmpretrain.registry import TRANSFORMS
from torch.nn import functional as F

# The identity lookup table, of shape (256, 1, 3).
_RAMP = np.arange(256, dtype=np.uint8)[:, None, None].repeat(3, axis=2)
# The blur that MMCV's and Pillow's sharpening start from.
_SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13


def is_bgr(image: np.ndarray) -> bool:
    """Return whether an image is a uint8 array of shape (H, W, 3)."""
    return image.dtype == np.uint8 and image.shape[2:] == (3,)


def resize_bicubic(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a uint8 BGR image to (height, width), with torch's kernel for Pillow's bicubic filter.

    It is several times as fast as Pillow's own. The two round and clip differently, so bytes differ
    by under 0.1 on average, and by more than 2 only at a few sharp edges.
    """
    image = np.require(image, requirements=['C', 'W'])
    planes = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
    planes = F.interpolate(planes, size, mode='bicubic', antialias=True)
    return planes[0].permute(1, 2, 0).numpy()


def _can_resize_quickly(transform: ResizeEdge | RandomResizedCrop, image: np.ndarray) -> bool:
    return (transform.backend, transform.interpolation) == ('pillow', 'bicubic') and is_bgr(image)


@TRANSFORMS.register_module()
class QuickResizeEdge(ResizeEdge):
    """A faster version of MMPretrain's `ResizeEdge`, with the same arguments.

    With `backend='pillow'` and `interpolation='bicubic'`, it resizes with PyTorch instead of
    Pillow. On COCO's images, pixel values differ by less than 0.1 on average, and about one in
    10,000 differs by more than 2. Use `ResizeEdge` in test pipelines, since exported models expect
    Pillow.
    """

    def _resize_img(self, results: dict) -> None:
        image, (width, height) = results['img'], results['scale']
        if not _can_resize_quickly(self, image):
            super()._resize_img(results)
            return
        results.update(img=resize_bicubic(image, (height, width)), img_shape=(height, width))
        results['scale_factor'] = (width / image.shape[1], height / image.shape[0])


@TRANSFORMS.register_module()
class QuickRandomResizedCrop(RandomResizedCrop):
    """A faster version of MMPretrain's `RandomResizedCrop`, with the same arguments and crops.

    With `backend='pillow'` and `interpolation='bicubic'`, it resizes with PyTorch instead of
    Pillow. Pixel values differ slightly, as in `QuickResizeEdge`.
    """

    def transform(self, results: dict) -> dict:
        """Crop `img` at random and resize it, and update `img_shape`."""
        if not _can_resize_quickly(self, image := results['img']):
            return super().transform(results)
        top, left, height, width = self.rand_crop_params(image)
        image = resize_bicubic(image[top : top + height, left : left + width], tuple(self.scale))
        results.update(img=image, img_shape=image.shape)
        return results


def _compute_histograms(image: np.ndarray) -> list[np.ndarray]:
    histograms = (cv2.calcHist([image], [channel], None, [256], [0, 256]) for channel in range(3))
    return [counts.ravel().astype(np.int64) for counts in histograms]


def _apply_table(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Apply a table of shape (256, 1, 3). OpenCV is faster with one channel's table at a time."""
    tables = cv2.split(table)
    if (table == table[..., :1]).all():
        return cv2.LUT(image, tables[0])
    return cv2.merge([cv2.LUT(*pair) for pair in zip(cv2.split(image), tables, strict=True)])


class _LookupTableMixin:
    """Applies `compute_table` to uint8 BGR images, and leaves others to the parent transform."""

    random_disable: Any

    def compute_table(self, image: np.ndarray) -> np.ndarray:
        """Return what each value of each channel becomes, with shape (256, 1, 3)."""
        raise NotImplementedError

    def transform(self, results: dict) -> dict:
        if not is_bgr(results['img']):
            return super().transform(results)  # type: ignore[misc]
        if not self.random_disable():
            image = np.ascontiguousarray(results['img'])
            results['img'] = _apply_table(image, self.compute_table(image).astype(np.uint8))
        return results


@TRANSFORMS.register_module()
class QuickAutoContrast(_LookupTableMixin, AutoContrast):
    """A faster version of MMPretrain's `AutoContrast`, with the same arguments and results."""

    def compute_table(self, image: np.ndarray) -> np.ndarray:
        """Return the table that stretches each channel's range to 0-255."""
        # One axis at a time, which NumPy vectorises.
        darkest, brightest = image.min(axis=0).min(axis=0), image.max(axis=0).max(axis=0)
        scale = 255 / np.maximum(brightest - darkest, 1)
        stretched = (_RAMP * scale - darkest * scale).clip(0, 255)
        return np.where(darkest < brightest, stretched, _RAMP)


@TRANSFORMS.register_module()
class QuickEqualize(_LookupTableMixin, Equalize):
    """A faster version of MMPretrain's `Equalize`, with the same arguments and results."""

    def compute_table(self, image: np.ndarray) -> np.ndarray:
        """Return the table that flattens each channel's histogram."""
        table = _RAMP.copy()
        for channel, counts in enumerate(_compute_histograms(image)):
            if step := counts[counts > 0][:-1].sum() // 255:
                darker = counts.cumsum() - counts
                table[:, 0, channel] = np.minimum((darker + step // 2) // step, 255)
        return table


@TRANSFORMS.register_module()
class QuickContrast(_LookupTableMixin, Contrast):
    """A faster version of MMPretrain's `Contrast`, with the same arguments and results."""

    def compute_table(self, image: np.ndarray) -> np.ndarray:
        """Return the table that scales each value's distance from the image's mean grey."""
        magnitude = self.random_magnitude() if self.magnitude is None else self.magnitude
        factor = 1 + self.random_negative(magnitude)
        grey = mmcv.bgr2gray(image)
        ramp = _RAMP.astype(np.float32)
        mean = np.full_like(ramp, round(cv2.sumElems(grey)[0] / grey.size))
        return cv2.addWeighted(ramp, factor, mean, 1 - factor, 0).clip(0, 255)


class _PointwiseMixin:
    """For a parent that maps each value by itself: runs it on the 256 values, not on the image."""

    def transform(self, results: dict) -> dict:
        if not is_bgr(results['img']):
            return super().transform(results)  # type: ignore[misc]
        table = super().transform({'img': _RAMP})['img']  # type: ignore[misc]
        if table is not _RAMP:
            results['img'] = _apply_table(results['img'], table)
        return results


class _QuickBrightness(_PointwiseMixin, Brightness):
    pass


class _QuickSolarize(_PointwiseMixin, Solarize):
    pass


class _QuickSolarizeAdd(_PointwiseMixin, SolarizeAdd):
    pass


class _QuickSharpness(Sharpness):
    """Blends the bytes directly, where its parent makes four float copies of the image."""

    def transform(self, results: dict) -> dict:
        if not is_bgr(image := results['img']):
            return super().transform(results)
        if not self.random_disable():
            magnitude = self.random_magnitude() if self.magnitude is None else self.magnitude
            factor = 1 + self.random_negative(magnitude)
            blurred = cv2.filter2D(image, -1, _SMOOTHING_KERNEL)
            # OpenCV rounds to the nearest byte, and the parent rounds down.
            results['img'] = cv2.addWeighted(image, factor, blurred, 1 - factor, -0.499)
        return results


_QUICK_OPERATIONS = {
    AutoContrast: QuickAutoContrast,
    Brightness: _QuickBrightness,
    Contrast: QuickContrast,
    Equalize: QuickEqualize,
    Sharpness: _QuickSharpness,
    Solarize: _QuickSolarize,
    SolarizeAdd: _QuickSolarizeAdd,
}


@TRANSFORMS.register_module()
class QuickRandAugment(RandAugment):
    """A faster version of MMPretrain's `RandAugment`, with the same arguments.

    It uses faster code for contrast, equalization, brightness, solarization and sharpness. The
    results are identical, except that a pixel value may differ by 1 after sharpening.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for index, policy in enumerate(self.policies):
            if quick := _QUICK_OPERATIONS.get(type(self.transforms[index])):
                self.transforms[index] = TRANSFORMS.build({**policy, 'type': quick})

    def transform(self, results: dict) -> dict | None:
        """Apply `num_policies` of the operations, chosen at random, to `img`."""
        image = results['img']
        # `RandomFlip` leaves a reversed view, which NumPy would copy a pixel at a time.
        if is_bgr(image) and image.strides[1] < 0:
            results['img'] = cv2.flip(image[:, ::-1], 1)
        return super().transform(results)


@TRANSFORMS.register_module()
class QuickRandomErasing(RandomErasing):
    """A faster version of MMPretrain's `RandomErasing`, with the same arguments.

    Its Gaussian noise has the same distribution, but comes from OpenCV's random generator. That
    generator is seeded from NumPy's, so runs stay reproducible.
    """

    def _fill_pixels(self, img: np.ndarray, top: int, left: int, h: int, w: int) -> np.ndarray:
        if self.mode != 'rand' or self.fill_std is None or not h * w:
            return super()._fill_pixels(img, top, left, h, w)
        cv2.setRNGSeed(np.random.randint(2**31))
        # OpenCV rounds to the nearest byte, and the parent rounds down.
        mean, std = np.array(self.fill_color, float) - 0.5, np.array(self.fill_std, float)
        noise = cv2.randn(np.empty((h, w, 3), np.uint8), mean, std)
        img[top : top + h, left : left + w] = noise
        return img


class PlanarPackInputs(PackInputs):
    """A base for our packing transforms, in which OpenCV separates an image's channels."""

    @staticmethod
    def format_input(input_: Any) -> Any:
        """Convert an image to a tensor (3, H, W), and anything else as the parent does."""
        if not (isinstance(input_, np.ndarray) and is_bgr(input_)):
            return PackInputs.format_input(input_)
        planes = np.empty((3, *input_.shape[:2]), np.uint8)
        cv2.split(input_, list(planes))
        return torch.from_numpy(planes)
