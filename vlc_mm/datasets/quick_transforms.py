"""Faster versions of the MMPretrain transforms that cost a data loader the most time.

They take their parents' arguments. The colour transforms give the same bytes as their parents, by
computing the effect on each of the 256 values once and then applying that lookup table.
"""

from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmpretrain.datasets import AutoContrast, Contrast, Equalize, ResizeEdge
from mmpretrain.registry import TRANSFORMS
from torch.nn import functional as F

# The identity lookup table, of shape (256, 1, 3).
_RAMP = np.arange(256, dtype=np.uint8)[:, None, None].repeat(3, axis=2)


@TRANSFORMS.register_module()
class QuickResizeEdge(ResizeEdge):
    """`ResizeEdge` with torch's kernel for Pillow's bicubic filter. A byte may differ by 2."""

    def _resize_img(self, results: dict) -> None:
        image, (width, height) = results['img'], results['scale']
        if (self.backend, self.interpolation) != ('pillow', 'bicubic') or not _is_bgr(image):
            super()._resize_img(results)
            return
        image = np.require(image, requirements=['C', 'W'])
        planes = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
        planes = F.interpolate(planes, (height, width), mode='bicubic', antialias=True)
        results.update(img=planes[0].permute(1, 2, 0).numpy(), img_shape=(height, width))
        results['scale_factor'] = (width / image.shape[1], height / image.shape[0])


def _is_bgr(image: np.ndarray) -> bool:
    return image.dtype == np.uint8 and image.shape[2:] == (3,)


def _compute_histograms(image: np.ndarray) -> list[np.ndarray]:
    histograms = (cv2.calcHist([image], [channel], None, [256], [0, 256]) for channel in range(3))
    return [counts.ravel().astype(np.int64) for counts in histograms]


class _LookupTableMixin:
    """Applies `compute_table` to uint8 BGR images, and leaves others to the parent transform."""

    random_disable: Any

    def compute_table(self, image: np.ndarray) -> np.ndarray:
        """Return what each value of each channel becomes, with shape (256, 1, 3)."""
        raise NotImplementedError

    def transform(self, results: dict) -> dict:
        if not _is_bgr(results['img']):
            return super().transform(results)  # type: ignore[misc]
        if not self.random_disable():
            image = np.ascontiguousarray(results['img'])
            results['img'] = cv2.LUT(image, self.compute_table(image).astype(np.uint8))
        return results


@TRANSFORMS.register_module()
class QuickAutoContrast(_LookupTableMixin, AutoContrast):
    """MMPretrain's `AutoContrast`, by a lookup table."""

    def compute_table(self, image: np.ndarray) -> np.ndarray:
        """Return the table that stretches each channel's range to 0-255."""
        ranges = np.array([np.flatnonzero(hist)[[0, -1]] for hist in _compute_histograms(image)])
        return mmcv.auto_contrast(_RAMP.clip(ranges[:, 0], ranges[:, 1]).astype(np.uint8))


@TRANSFORMS.register_module()
class QuickEqualize(_LookupTableMixin, Equalize):
    """MMPretrain's `Equalize`, by a lookup table."""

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
    """MMPretrain's `Contrast`, by a lookup table."""

    def compute_table(self, image: np.ndarray) -> np.ndarray:
        """Return the table that scales each value's distance from the image's mean grey."""
        magnitude = self.random_magnitude() if self.magnitude is None else self.magnitude
        factor = 1 + self.random_negative(magnitude)
        grey = mmcv.bgr2gray(image)
        ramp = _RAMP.astype(np.float32)
        mean = np.full_like(ramp, round(cv2.sumElems(grey)[0] / grey.size))
        return cv2.addWeighted(ramp, factor, mean, 1 - factor, 0).clip(0, 255)
