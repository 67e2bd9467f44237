"""Opens photos. A photo is turned upright by its EXIF tag, and boxes refer to it as turned."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vlc_mm.errors import InputError


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError:
        raise InputError(
            f"The image {path} does not exist. Check the data set's data_root and data_prefix."
        ) from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f'The image {path} cannot be decoded ({error}). Replace it, or remove its records.'
        ) from error


def upright_size(path: str) -> tuple[int, int]:
    """(height, width), from the header alone."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def read_bgr(path: str, stated_size: tuple[int, int] | None = None) -> np.ndarray:
    """Pixels `(H, W, 3)` in OpenMMLab's channel order.

    Annotations made on the stored pixels of a turned photo show it by their `stated_size`; the
    photo then stays as stored.
    """
    with _opened(path) as stored:
        image = stored
        if stored.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(stored)
            if stated_size == stored.size[::-1] != image.size[::-1]:
                image = stored
        if image.mode.startswith('I'):  # Pillow would clip 16-bit values instead of scaling them.
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.mode != 'RGB':
            image = image.convert('RGB')
        pixels = np.frombuffer(bytearray(image.tobytes('raw', 'BGR')), dtype=np.uint8)
        return pixels.reshape(image.height, image.width, 3)
