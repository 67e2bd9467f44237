"""MMPretrain's steps that cost a loader most, with the same arguments and in less time.

The colour steps give the same bytes as their parents, through a table of the 256 values.
"""

from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmpretrain.datasets import AutoContrast, Contrast, Equalize, ResizeEdge
from mmpretrain.registry import TRANSFORMS
from torch.nn import functional as F

_RAMP = np.arange(256, dtype=np.uint8)[:, None, None].repeat(3, axis=2)


@TRANSFORMS.register_module()
class QuickResizeEdge(ResizeEdge):
    """Pillow's bicubic filter by torch's vectorised kernel. A byte may differ by 2."""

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


def _histograms(image: np.ndarray) -> list[np.ndarray]:
    counts = (cv2.calcHist([image], [channel], None, [256], [0, 256]) for channel in range(3))
    return [each.ravel().astype(np.int64) for each in counts]


class _ByTable:
    random_disable: Any

    def table(self, image: np.ndarray) -> np.ndarray:
        """`(256, 1, 3)`: what each value of each channel becomes."""
        raise NotImplementedError

    def transform(self, results: dict) -> dict:
        if not _is_bgr(results['img']):
            return super().transform(results)  # type: ignore[misc]
        if not self.random_disable():
            image = np.ascontiguousarray(results['img'])
            results['img'] = cv2.LUT(image, self.table(image).astype(np.uint8))
        return results


@TRANSFORMS.register_module()
class QuickAutoContrast(_ByTable, AutoContrast):
    def table(self, image: np.ndarray) -> np.ndarray:
        least, most = np.array([np.flatnonzero(counts)[[0, -1]] for counts in _histograms(image)]).T
        return mmcv.auto_contrast(_RAMP.clip(least, most).astype(np.uint8))


@TRANSFORMS.register_module()
class QuickEqualize(_ByTable, Equalize):
    def table(self, image: np.ndarray) -> np.ndarray:
        table = _RAMP.copy()
        for channel, counts in enumerate(_histograms(image)):
            if step := counts[counts > 0][:-1].sum() // 255:
                darker = counts.cumsum() - counts
                table[:, 0, channel] = np.minimum((darker + step // 2) // step, 255)
        return table


@TRANSFORMS.register_module()
class QuickContrast(_ByTable, Contrast):
    def table(self, image: np.ndarray) -> np.ndarray:
        magnitude = self.random_magnitude() if self.magnitude is None else self.magnitude
        factor, grey = 1 + self.random_negative(magnitude), mmcv.bgr2gray(image)
        ramp = _RAMP.astype(np.float32)
        mean = np.full_like(ramp, round(cv2.sumElems(grey)[0] / grey.size))
        return cv2.addWeighted(ramp, factor, mean, 1 - factor, 0).clip(0, 255)
