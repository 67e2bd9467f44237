"""Transforms that load, resize and augment images while keeping their boxes and text correct.

Each takes and returns MMCV's `results` dict, whose `img` is a uint8 BGR array of shape (H, W, 3).
Boxes stay (x1, y1, x2, y2) in the pixels of `ori_shape`, whatever size the image is resized to.
"""

import re
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform, Resize
from mmpretrain.registry import TRANSFORMS
from PIL import Image

from vlc_mm.datasets.images import read_bgr, read_photo, require_annotated_size
from vlc_mm.datasets.quick_transforms import PlanarPackInputs, is_bgr, resize_bicubic
from vlc_mm.errors import InputError, require_fraction
from vlc_mm.text.directions import can_mirror, swap_left_right

_BOX_KEYS = ('gt_bboxes', 'phrase_bboxes', 'crowd_bboxes')
# Annotations that are measured in pixels, so that the image must be decoded at its full size.
_PIXEL_KEYS = ('height', *_BOX_KEYS, 'segmentation', 'instances')
_GEOMETRIC = re.compile('Crop|Flip|Resize|Pad|Rotat|Shear|Translate|Affine|Perspective|Mosaic')


def refuse_unsafe_geometry(transform: Any) -> None:
    """Raise an `InputError` if a transform, or one nested in it, is unsafe for grounding.

    Other packages' crops, flips and warps move the pixels, but not our boxes or the text's "left"
    and "right". They are recognised by their class names. MMCV's `Resize` is allowed.
    """
    cls = type(transform)
    if cls.__module__ != __name__ and cls is not Resize and _GEOMETRIC.search(cls.__name__):
        raise InputError(
            f'{cls.__name__} would make the boxes or the text untrue. In a grounding pipeline, '
            'use StretchImage, CropAroundTargets and FlipWithText.'
        )
    children = getattr(transform, 'transforms', None) or ()
    for child in children if isinstance(children, list | tuple) else [children]:
        refuse_unsafe_geometry(child)


def mirror_pixels(results: dict) -> dict:
    """Flip `img` horizontally, leaving the text and boxes alone, and return `results`."""
    results['img'] = cv2.flip(results['img'], 1)
    return results


def _scale_boxes(results: dict, scale: np.ndarray) -> None:
    """Multiply all of a sample's boxes by a (vertical, horizontal) scale."""
    for key in results.keys() & _BOX_KEYS:
        results[key] = (results[key] * np.tile(scale[::-1], 2)).astype(np.float32)


def _require_original_size(results: dict, transform: object) -> None:
    if results['img'].shape[:2] != tuple(results['ori_shape']):
        raise InputError(f'{type(transform).__name__} follows a resize. Move it before the resize.')


@TRANSFORMS.register_module()
class LoadPhoto(BaseTransform):
    """Load the image at `img_path`, or the bytes in `img_stored`, as an 8-bit color image.

    The image is rotated upright according to its EXIF tag, and boxes refer to the upright image.
    However, if the annotations give the width and height of the unrotated image, the image is not
    rotated.

    Transparent pixels become white. A 16-bit grayscale image is assumed to use 8, 10, 12, 14 or 16
    bits: the smallest of these bit depths that can represent its maximum value. It is scaled from
    that depth to 8 bits. A floating-point image is assumed to have the range [0, 1] if its maximum
    is at most 1, and [0, 255] if its maximum is from 16 to 255. Otherwise, its maximum becomes
    white. Pillow keeps only the top 8 bits of 16-bit color, so you get a warning if the result is
    nearly black.

    A JPEG, PNG or HEIC image above 100 megapixels is loaded at a quarter of its width and height.
    Its boxes are scaled down with it, and `PackGroundingInputs` scales them back to the full size.

    Args:
        min_side: Decode a large JPEG at a half, a quarter or an eighth of its size, as long as
            both sides keep at least this length. This is faster. It does not apply to an image with
            boxes, masks or an annotated size.
    """

    def __init__(self, min_side: int | None = None) -> None:
        self.min_side = min_side

    def transform(self, results: dict) -> dict:
        """Set `img`, unless it is there already, and `img_shape` and `ori_shape`.

        Raises:
            UnreadableImageError: If it cannot be decoded, or differs from `height` and `width`.
        """
        expected = (results['height'], results['width']) if 'height' in results else None
        path, stored = str(results.get('img_path')), results.get('img_stored')
        is_measured = bool(results.keys() & _PIXEL_KEYS)
        if results.get('img') is not None:
            size = results['img'].shape[:2]
        elif 'instances' in results:  # MMDetection's transforms would not scale these.
            results['img'] = read_bgr(path, expected, stored)
            size = results['img'].shape[:2]
        else:
            min_side = None if is_measured else self.min_side
            results['img'], size = read_photo(results['img_path'], expected, stored, min_side)
        require_annotated_size(path, size, expected)
        results['img_shape'] = results['ori_shape'] = loaded = results['img'].shape[:2]
        if is_measured and loaded != size:
            results['reduction'] = np.divide(size, loaded)
            _scale_boxes(results, 1 / results['reduction'])
        return results


@TRANSFORMS.register_module()
class StretchImage(BaseTransform):
    """Resize the whole image, ignoring its aspect ratio, with an antialiased bicubic filter.

    Args:
        size: The side of a square, or (height, width).
        quick: Resize with PyTorch instead of Pillow. This is several times as fast, and gives
            nearly the same pixels. Leave it off in test pipelines, because exported models expect
            Pillow's resizing.
    """

    quick = False

    def __init__(self, size: int | Sequence[int], quick: bool = False) -> None:
        self.size = (size, size) if isinstance(size, int) else (size[0], size[1])
        if quick:  # Existing stem caches are named by this object's `vars`.
            self.quick = True

    def transform(self, results: dict) -> dict:
        """Resize `img`, and update `img_shape`."""
        if results['img'].shape[:2] != self.size:
            results['img'] = self._resize(results['img'])
        results['img_shape'] = self.size
        return results

    def _resize(self, image: np.ndarray) -> np.ndarray:
        if self.quick and is_bgr(image):
            return resize_bicubic(image, self.size)
        return np.array(Image.fromarray(image).resize(self.size[::-1], Image.Resampling.BICUBIC))


@TRANSFORMS.register_module()
class ResizeToPatches(BaseTransform):
    """Resize an image as ViLT does, keeping its aspect ratio.

    The images of a batch then differ in size, so the data loader needs `pseudo_collate`.

    Args:
        short_side: The length of the shorter side. It is reduced if the longer side would exceed
            1333 / 800 times this length.
        patch_size: Both sides are rounded down to a multiple of this.
    """

    def __init__(self, short_side: int = 384, patch_size: int = 32) -> None:
        self.short_side = short_side
        self.patch_size = patch_size

    def transform(self, results: dict) -> dict:
        """Resize `img`, and update `img_shape`."""
        sides = results['img'].shape[:2]
        scale = min(self.short_side / min(sides), int(1333 / 800 * self.short_side) / max(sides))
        patches = [max(1, int(side * scale + 0.5) // self.patch_size) for side in sides]
        return StretchImage([count * self.patch_size for count in patches]).transform(results)


@TRANSFORMS.register_module()
class FlipWithText(BaseTransform):
    """Flip the image and its boxes horizontally, and swap "left" and "right" in the text.

    A sample is never flipped if the swap might not keep its text correct. This applies to texts
    that contain any of the following:

    - A clock position ("at 3 o'clock") or a compass direction.
    - An abbreviation or a misspelling of "left" or "right".
    - "Right" in the sense of "directly", as in "right behind".
    - An ordinal that is not followed by "left" or "right", as in "the second car".
    - A letter outside ASCII.

    The rules are for English, so remove this transform for other languages. Put it before any
    resize. A flip drops the sample's mask.

    Args:
        prob: The probability of flipping.
    """

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = require_fraction('FlipWithText.prob', prob, closed=True)

    def transform(self, results: dict) -> dict:
        """Flip the sample at random. The image must still have its original size."""
        if self.should_flip(results['text']):
            _require_original_size(results, self)
            self.mirror_labels(mirror_pixels(results), results['img'].shape[1])
        return results

    def should_flip(self, text: str) -> bool:
        """Decide at random whether to flip the sample that has this text."""
        return np.random.rand() < self.prob and can_mirror(text)

    @staticmethod
    def mirror_labels(results: dict, width: int) -> None:
        """Update the text, spans and boxes in place for a mirrored image, and drop the mask.

        Args:
            results: The sample.
            width: The original image's width in pixels.
        """
        text = results['text']
        results['text'] = swap_left_right(text)
        if 'phrase_spans' in results:
            spans = results['phrase_spans']
            moved_spans = [[len(swap_left_right(text[:at])) for at in span] for span in spans]
            results['phrase_spans'] = moved_spans
        for key in _BOX_KEYS:
            if key in results:
                boxes = results[key].copy()
                boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
                results[key] = boxes
        results.pop('segmentation', None)


@TRANSFORMS.register_module()
class CropAroundTargets(BaseTransform):
    """Trim a random margin from each side of the image, without cutting into any box.

    Later transforms treat the crop as the original image. Put this before any resize. A crop drops
    the sample's mask. Keep `max_trim` small, because a large trim can remove other objects that the
    text mentions.

    Args:
        prob: The probability of cropping.
        max_trim: The largest fraction of the width or height to trim from each side.
    """

    def __init__(self, prob: float = 0.5, max_trim: float = 0.1) -> None:
        self.prob = require_fraction('CropAroundTargets.prob', prob, closed=True)
        self.max_trim = require_fraction('CropAroundTargets.max_trim', max_trim)

    def transform(self, results: dict) -> dict:
        """Crop the sample at random, shifting its boxes and dropping its mask."""
        if np.random.rand() >= self.prob:
            return results
        _require_original_size(results, self)
        keys = [key for key in _BOX_KEYS if key in results]
        size = np.array(results['img'].shape[1::-1])
        boxes = np.concatenate([results[key] for key in keys])
        if not len(boxes):  # With no target, keep the centre.
            boxes = np.array([[*(size - 1) // 2, *size // 2 + 1]])
        margins = np.array([boxes[:, :2].min(axis=0), size - boxes[:, 2:].max(axis=0)])
        trims = (np.random.rand(2, 2) * margins.clip(0, size * self.max_trim)).astype(int)
        (left, top), (right, bottom) = trims[0], size - trims[1]
        results['img'] = results['img'][top:bottom, left:right]
        results['img_shape'] = results['ori_shape'] = results['img'].shape[:2]
        for key in keys:
            results[key] = results[key] - np.array([left, top] * 2, dtype=np.float32)
        results.pop('segmentation', None)
        return results


@TRANSFORMS.register_module()
class PackGroundingInputs(PlanarPackInputs):
    """Pack a sample like MMPretrain's `PackInputs`, keeping its text, boxes, category and mask.

    Make this the last step of a grounding pipeline. The packed boxes are in the pixels of the image
    before it was resized.
    """

    def __init__(self) -> None:
        image_keys = ('sample_idx', 'img_path', 'ori_shape', 'img_shape')
        super().__init__(
            algorithm_keys=('text', *_BOX_KEYS, 'phrase_spans'),
            meta_keys=(*image_keys, 'split', 'segmentation', 'category'),
        )

    def transform(self, results: dict) -> dict:
        """Return `inputs` and `data_samples`, with the boxes in the original image's pixels."""
        if 'scale_factor' in results and 'gt_bboxes' in results:
            # MMCV's `Resize` scaled them with the image.
            scale = np.tile(np.array(results['scale_factor'], dtype=np.float32), 2)
            results['gt_bboxes'] = results['gt_bboxes'] / scale
        if (reduction := results.pop('reduction', None)) is not None:
            _scale_boxes(results, reduction)
            height, width = np.rint(reduction * results['ori_shape']).astype(int).tolist()
            results['ori_shape'] = height, width
        return super().transform(results)
