"""Pipeline steps. Boxes stay xyxy in the pixels of `ori_shape`, whatever size the image has."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform, Resize
from mmpretrain.datasets import PackInputs
from mmpretrain.registry import TRANSFORMS
from PIL import Image

from vlc_mm.datasets.images import read_bgr
from vlc_mm.errors import InputError, UnreadableImageError, require_fraction
from vlc_mm.text.directions import can_mirror, mirror

_BOX_KEYS = ('gt_bboxes', 'phrase_bboxes')
_IN_PIXELS = ('height', *_BOX_KEYS, 'segmentation', 'instances')
_GEOMETRIC = re.compile('Crop|Flip|Resize|Pad|Rotat|Shear|Translate|Affine|Perspective|Mosaic')


def refuse_unsafe_geometry(step: Any) -> None:
    """Other packages' geometric steps would move the pixels away from their boxes or words."""
    kind = type(step)
    if kind.__module__ != __name__ and kind is not Resize and _GEOMETRIC.search(kind.__name__):
        raise InputError(
            f'{kind.__name__} would make the boxes or the text untrue. In a grounding pipeline, '
            'use StretchImage, CropAroundTargets and FlipWithText.'
        )
    inner = getattr(step, 'transforms', None) or ()
    for each in inner if isinstance(inner, list | tuple) else [inner]:
        refuse_unsafe_geometry(each)


def mirror_pixels(results: dict) -> dict:
    """Swap the left and right of `img`, and of nothing else."""
    results['img'] = np.ascontiguousarray(results['img'][:, ::-1])
    return results


def _require_original_size(results: dict, step: object) -> None:
    if results['img'].shape[:2] != tuple(results['ori_shape']):
        raise InputError(f'{type(step).__name__} follows a resize. Move it before that step.')


@TRANSFORMS.register_module()
class LoadPhoto(BaseTransform):
    """Reads `img_path` into `img` (BGR), unless `img` is already there.

    Args:
        min_side: Let a large JPEG be decoded at a half, a quarter or an eighth of its size, as far
            as both sides keep this length. One with a stated size, boxes or masks is read whole.
    """

    def __init__(self, min_side: int | None = None) -> None:
        self.min_side = min_side

    def transform(self, results: dict) -> dict:
        stated = (results['height'], results['width']) if 'height' in results else None
        if results.get('img') is None:
            path, stored = results['img_path'], results.get('img_stored')
            whole = any(key in results for key in _IN_PIXELS)
            results['img'] = read_bgr(path, stated, stored, None if whole else self.min_side)
        size = results['img'].shape[:2]
        if stated not in (None, size):
            raise UnreadableImageError.of(
                str(results.get('img_path')),
                f'is {size[1]} x {size[0]}, but was annotated at {results["width"]} x '
                f'{results["height"]}',
                'Use the original photos, or scale the annotations to match',
            )
        results['img_shape'] = results['ori_shape'] = size
        return results


@TRANSFORMS.register_module()
class StretchImage(BaseTransform):
    """Resizes the whole image to `size`, a side or (height, width), with antialiasing."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = (size, size) if isinstance(size, int) else (size[0], size[1])

    def transform(self, results: dict) -> dict:
        if results['img'].shape[:2] != self.size:
            image = Image.fromarray(results['img'])
            results['img'] = np.array(image.resize(self.size[::-1], Image.Resampling.BICUBIC))
        results['img_shape'] = self.size
        return results


@TRANSFORMS.register_module()
class ResizeToPatches(BaseTransform):
    """ViLT's resize. It keeps the proportions, so its loader needs `pseudo_collate`.

    The shorter side becomes `short_side`, unless the longer would exceed 1333 / 800 of that.
    Both then shrink to whole patches.
    """

    def __init__(self, short_side: int = 384, patch_size: int = 32) -> None:
        self.short_side, self.patch_size = short_side, patch_size

    def transform(self, results: dict) -> dict:
        sides, longest = results['img'].shape[:2], int(1333 / 800 * self.short_side)
        scale = min(self.short_side / min(sides), longest / max(sides))
        patches = [max(1, int(side * scale + 0.5) // self.patch_size) for side in sides]
        return StretchImage([count * self.patch_size for count in patches]).transform(results)


@TRANSFORMS.register_module()
class FlipWithText(BaseTransform):
    """Mirrors the image and its boxes, and swaps "left" and "right" in an English text.

    A text that a swap would not keep true ("at 3 o'clock", "right behind") is never flipped.
    """

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = require_fraction('FlipWithText.prob', prob, closed=True)

    def transform(self, results: dict) -> dict:
        if self.draws_flip(results['text']):
            _require_original_size(results, self)
            self.mirror_labels(mirror_pixels(results), results['img'].shape[1])
        return results

    def draws_flip(self, text: str) -> bool:
        """Decide at random whether to flip the sample that has this text."""
        return np.random.rand() < self.prob and can_mirror(text)

    @staticmethod
    def mirror_labels(results: dict, width: int) -> None:
        """Make the text and the boxes true of the mirrored image, which is `width` wide."""
        text = results['text']
        results['text'] = mirror(text)
        if 'phrase_spans' in results:
            spans = results['phrase_spans']
            results['phrase_spans'] = [[len(mirror(text[:at])) for at in span] for span in spans]
        for key in _BOX_KEYS:
            if key in results:
                boxes = results[key].copy()
                boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
                results[key] = boxes
        results.pop('segmentation', None)


@TRANSFORMS.register_module()
class CropAroundTargets(BaseTransform):
    """Trims up to `max_trim` of the image from each side, never cutting into a box.

    The crop becomes the original image. Small trims keep most of what a text mentions beside
    its target.
    """

    def __init__(self, prob: float = 0.5, max_trim: float = 0.1) -> None:
        self.prob = require_fraction('CropAroundTargets.prob', prob, closed=True)
        self.max_trim = require_fraction('CropAroundTargets.max_trim', max_trim)

    def transform(self, results: dict) -> dict:
        if np.random.rand() >= self.prob:
            return results
        _require_original_size(results, self)
        keys = [key for key in _BOX_KEYS if key in results]
        boxes = np.concatenate([results[key] for key in keys])
        size = np.array(results['img'].shape[1::-1])
        room = np.array([boxes[:, :2].min(axis=0), size - boxes[:, 2:].max(axis=0)])
        trims = (np.random.rand(2, 2) * room.clip(0, size * self.max_trim)).astype(int)
        (left, top), (right, bottom) = trims[0], size - trims[1]
        results['img'] = results['img'][top:bottom, left:right]
        results['img_shape'] = results['ori_shape'] = results['img'].shape[:2]
        for key in keys:
            results[key] = results[key] - np.array([left, top] * 2, dtype=np.float32)
        results.pop('segmentation', None)
        return results


@TRANSFORMS.register_module()
class PackGroundingInputs(PackInputs):
    """MMPretrain's `PackInputs` with grounding's fields."""

    def __init__(self) -> None:
        super().__init__(
            algorithm_keys=('text', *_BOX_KEYS, 'phrase_spans'),
            meta_keys=('sample_idx', 'img_path', 'ori_shape', 'img_shape', 'split', 'segmentation'),
        )

    def transform(self, results: dict) -> dict:
        if 'scale_factor' in results and 'gt_bboxes' in results:
            # MMCV's `Resize` scaled them with the image.
            scale = np.tile(np.array(results['scale_factor'], dtype=np.float32), 2)
            results['gt_bboxes'] = results['gt_bboxes'] / scale
        return super().transform(results)
