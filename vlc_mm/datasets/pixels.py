"""Converts a decoded image of any mode and depth to 8 bits a colour.

A large image is converted strip by strip, so that it is never copied whole on the way.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image

_STRIP_PIXELS = 1 << 22
# A float image whose brightest value is in this range is taken to be on a scale of 0 to 255.
_BYTE_SCALE_PEAKS = (16, 255)


def _iter_strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Yield the top row and the pixels of each strip. Their heights are a `multiple`."""
    rows = max(1, _STRIP_PIXELS // image.width // multiple) * multiple
    if rows >= image.height:
        yield 0, image
        return
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _find_peak(image: Image.Image) -> float:
    strips = (np.asarray(strip) for _, strip in _iter_strips(image))
    return max(float(values.max(initial=0, where=np.isfinite(values))) for values in strips)


def _scale_to_bytes(image: Image.Image, peak: float) -> Image.Image:
    """Scale deep grey values, of which `peak` is the brightest. Pillow would clip them."""
    values = np.asarray(image)
    if image.mode == 'F':
        white = 255 if _BYTE_SCALE_PEAKS[0] <= peak <= _BYTE_SCALE_PEAKS[1] else max(peak, 1)
        values = np.nan_to_num(values).clip(0, white) * (255 / white) + 0.5
    else:
        # Cameras store 8, 10, 12 or 14 bits in 16, and the file seldom says how many.
        bits = max(8, int(peak).bit_length())
        values = values >> (bits + bits % 2 - 8)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def _convert(image: Image.Image, peak: float | None) -> Image.Image:
    if peak is not None:
        image = _scale_to_bytes(image, peak)
    if image.mode in ('RGBA', 'RGBa', 'LA', 'PA') or 'transparency' in image.info:
        # What lies under a transparent pixel is arbitrary; a web page would show white.
        white = Image.new('RGBA', image.size, 'white')
        image = Image.alpha_composite(white, image.convert('RGBA'))
    return image if image.mode == 'RGB' else image.convert('RGB')


def convert_to_rgb(image: Image.Image, reduction: int = 1) -> Image.Image:
    """Return a loaded image as 8-bit RGB, with its sides divided by `reduction` and rounded up."""
    if image.mode == 'RGB' and 'transparency' not in image.info:
        return image if reduction == 1 else image.reduce(reduction)
    peak = None
    if image.mode.startswith(('I', 'F')):
        # The HEIC decoder has already scaled its values to 16 bits.
        peak = 2**16 - 1 if image.format == 'HEIF' else _find_peak(image)
    result = Image.new('RGB', (-(-image.width // reduction), -(-image.height // reduction)))
    for top, strip in _iter_strips(image, reduction):
        result.paste(_convert(strip, peak).reduce(reduction), (0, top // reduction))
    return result


def to_bgr_array(image: Image.Image) -> np.ndarray:
    """Return an RGB image as a uint8 array of shape (H, W, 3), in BGR order."""
    pixels = np.empty((image.height, image.width, 3), dtype=np.uint8)
    for top, strip in _iter_strips(image):
        # Not OpenCV, which `make gpu-report` must do without.
        values = np.frombuffer(strip.tobytes('raw', 'BGR'), dtype=np.uint8)
        pixels[top : top + strip.height] = values.reshape(strip.height, strip.width, 3)
    return pixels
