"""Masks to and from COCO's encodings."""

import warnings

import numpy as np
from pycocotools import mask as coco_mask

from vlc_mm.errors import InputError


def decode_segmentation(segmentation: list | dict, size: tuple[int, int], image: str) -> np.ndarray:
    """Polygons or a run-length encoding as booleans of `size` (height, width)."""
    if isinstance(segmentation, list):
        encoded = coco_mask.merge(coco_mask.frPyObjects(segmentation, *size))
    elif tuple(segmentation['size']) != tuple(size):
        raise InputError(
            f'A mask of {image} has the size {segmentation["size"]}, and the image {[*size]}. '
            "Encode the mask at the image's [height, width]."
        )
    elif isinstance(segmentation['counts'], list):
        encoded = coco_mask.frPyObjects(segmentation, *size)
    else:
        encoded = segmentation
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', DeprecationWarning)  # pycocotools under NumPy 2.
        return coco_mask.decode(encoded).astype(bool)


def encode_mask(mask: np.ndarray) -> dict:
    encoded = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {'size': encoded['size'], 'counts': encoded['counts'].decode()}
