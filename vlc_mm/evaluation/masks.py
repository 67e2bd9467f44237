"""Encode, decode, check and measure masks in COCO's formats.

A COCO mask is either a list of polygons, each `[x1, y1, x2, y2, ...]` in pixels, or a run-length
encoding (RLE), `{'size': [height, width], 'counts': ...}`. The counts are the lengths of
alternating runs of background and object, column by column, as a list or a compressed string.
"""

import warnings

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from vlc_mm.errors import InputError

# pycocotools allocates memory in proportion to the length of a polygon's outline.
_MAX_COORDINATE = 1e6


def encode_mask(mask: np.ndarray) -> dict:
    """Encode a binary `(H, W)` mask as a compressed RLE that can be saved as JSON."""
    rle = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {'size': rle['size'], 'counts': rle['counts'].decode()}


def _decode_rle(rle: dict) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', DeprecationWarning)  # pycocotools under NumPy 2.
        return coco_mask.decode(rle)


def decode_segmentation(segmentation: list | dict, size: tuple[int, int], image: str) -> np.ndarray:
    """Decode polygons or an RLE into a boolean `(H, W)` mask.

    Args:
        segmentation: The COCO mask.
        size: The image's height and width.
        image: The image's path, for the error message.

    Raises:
        InputError: If an RLE has another size than the image.
    """
    if isinstance(segmentation, list):
        rle = coco_mask.merge(coco_mask.frPyObjects(segmentation, *size))
    elif tuple(segmentation['size']) != tuple(size):
        raise InputError(
            f'A mask of {image} has the size {segmentation["size"]}, and the image {[*size]}. '
            "Encode the mask at the image's [height, width]."
        )
    elif isinstance(segmentation['counts'], list):
        rle = coco_mask.frPyObjects(segmentation, *size)
    else:
        rle = segmentation
    return _decode_rle(rle).astype(bool)


def _decompress_counts(counts: str | bytes) -> np.ndarray:
    """Return the run lengths in a compressed string, which pycocotools does not expose."""
    packed = counts.encode() if isinstance(counts, str) else counts
    digits = np.frombuffer(packed, np.uint8).astype(np.int64) - ord('0')
    if not len(digits) or digits.min() < 0 or digits.max() > 63 or digits[-1] > 31:
        raise ValueError("a mask's counts are damaged")
    # Each number is signed and in base 32, lowest digit first. Bit 32 means that a digit follows.
    lasts = np.flatnonzero(digits < 32)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    powers = np.arange(len(digits)) - np.repeat(firsts, lasts - firsts + 1)
    values = digits & 31
    values[lasts] -= 2 * (values[lasts] & 16)
    lengths = np.add.reduceat(values << 5 * powers, firsts)
    # From the fourth on, a number is the difference from the run two before it.
    lengths[1::2] = lengths[1::2].cumsum()
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths


def _rasterise_polygons(polygons: list, size: tuple[int, int]) -> dict:
    for polygon in polygons:
        if len(polygon) < 6 or len(polygon) % 2:
            raise ValueError('a polygon is not three or more x, y pairs')
        if not np.abs(np.array(polygon, dtype=float)).max() < _MAX_COORDINATE:
            raise ValueError("a polygon's vertex is not a number, or is nowhere near the image")
    return coco_mask.merge(coco_mask.frPyObjects(polygons, *size))


def to_checked_rle(mask: list | dict, size: tuple[int, int]) -> dict:
    """Convert a mask from an untrusted file to an RLE that is safe to pass to pycocotools.

    pycocotools checks little, and damaged input can make it hang or write outside its buffers.

    Args:
        mask: Polygons or an RLE.
        size: The image's height and width.

    Raises:
        ValueError: If the mask is damaged or has another size.
    """
    rle = _rasterise_polygons(mask, size) if isinstance(mask, list) else mask
    if tuple(rle['size']) != size:
        raise ValueError(f'a mask has the size {rle["size"]}, and the image {[*size]}')
    counts, num_pixels = rle['counts'], size[0] * size[1]
    lengths = np.array(counts, np.int64) if isinstance(counts, list) else _decompress_counts(counts)
    if lengths.sum() != num_pixels or lengths.min() < 0 or lengths.max() > num_pixels:
        raise ValueError("a mask's counts do not add up to its size")
    # pycocotools stops early at empty runs. Two runs that end at the same pixel cancel each other.
    ends, repeats = np.unique(lengths.cumsum(), return_counts=True)
    lengths = np.diff(ends[(repeats % 2 == 1) | (ends == num_pixels)], prepend=0)
    # It also overruns its string by a byte if every count is huge, which final zeros prevent.
    return coco_mask.frPyObjects({'size': size, 'counts': [*lengths.tolist(), 0, 0, 0]}, *size)


def measure_overlap(first: dict, second: dict) -> tuple[int, int]:
    """Count the pixels in the intersection and in the union of two RLEs of the same size."""
    first_area, second_area = coco_mask.area([first, second]).tolist()
    # Against a "crowd" mask, COCO's IoU is the intersection over the first mask's area.
    intersection = round(coco_mask.iou([first], [second], [True]).item() * first_area)
    return intersection, first_area + second_area - intersection


def measure_convexity(rle: dict) -> float:
    """Return a mask's pixel count over that of its convex hull, or NaN for an empty mask."""
    # The transpose has the row-major layout that OpenCV needs, and the same convexity.
    contours, _ = cv2.findContours(_decode_rle(rle).T, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return float('nan')
    hull = cv2.convexHull(np.concatenate(contours)).reshape(-1, 2)
    # Pick's theorem counts the hull's pixels exactly, so a small disc is not taken for concave.
    boundary_pixels = np.gcd.reduce(hull - np.roll(hull, 1, axis=0), axis=1).sum()
    return float(coco_mask.area(rle) / (cv2.contourArea(hull) + boundary_pixels / 2 + 1))
