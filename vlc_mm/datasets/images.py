"""Decodes images, for training and inference alike.

An image is turned upright by its EXIF tag, and boxes refer to it as turned. Any failure to read one
becomes an `UnreadableImageError`.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from vlc_mm.errors import UnreadableImageError

IMAGE_SUFFIXES = ('.jpg', '.jpeg', '.png', '.webp', '.bmp', '.gif', '.tif', '.tiff', '.avif')
MAX_PIXELS = 100_000_000
# Resizing by the shorter side would blow a narrower strip up beyond any memory.
MAX_ASPECT_RATIO = 100
_REPLACE = 'Replace it, or remove its records'
_RESIZE = 'Resize it, or remove its records'
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ByteRange(NamedTuple):
    """Where an image's bytes lie inside a larger file, such as a tar shard."""

    file: str
    offset: int
    size: int

    def read(self) -> bytes:
        """Return the bytes."""
        with open(self.file, 'rb', buffering=0) as file:
            file.seek(self.offset)
            return file.read(self.size)


def image_path(root: str, name: str) -> str:
    """Join an annotation's image name to the image folder `root`.

    Of a name that starts with a Windows drive, the longest tail that exists under `root` is used.
    """
    if name[1:3] == ':/':
        parts = name.split('/')
        tails = ('/'.join(parts[start:]) for start in range(1, len(parts)))
        name = next((tail for tail in tails if os.path.isfile(os.path.join(root, tail))), parts[-1])
    return os.path.normpath(os.path.join(root, name))


def _check_size(path: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        limit = f'{MAX_PIXELS:,} pixels'
    elif max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        limit = f'{MAX_ASPECT_RATIO} to 1'
    else:
        return
    reason = f'is {width} x {height}, which is above the limit of {limit}'
    raise UnreadableImageError.of(path, reason, _RESIZE)


@contextmanager
def _open_image(path: str, stored: ByteRange | bytes | None = None) -> Iterator[Image.Image]:
    """Open an image of an acceptable size. A decoding error in the block is translated too."""
    try:
        data = stored.read() if isinstance(stored, ByteRange) else stored
        with Image.open(path if data is None else io.BytesIO(data)) as image:
            _check_size(path, *image.size)
            yield image
    except (UnreadableImageError, MemoryError):
        raise
    except FileNotFoundError:
        remedy = "Check the data set's data_root and data_prefix"
        raise UnreadableImageError.of(path, 'does not exist', remedy) from None
    except Image.DecompressionBombError:
        reason = f'is above the limit of {MAX_PIXELS:,} pixels'
        raise UnreadableImageError.of(path, reason, _RESIZE) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError.of(path, 'cannot be decoded (not an image)', _REPLACE) from None
    except Exception as error:  # A damaged file can make a decoder raise nearly anything.
        raise UnreadableImageError.of(path, f'cannot be decoded ({error})', _REPLACE) from error


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata does not spoil the pixels.
        return 1


def read_upright_size(path: str) -> tuple[int, int]:
    """Return an image's (height, width) once it is upright, reading only its header."""
    with _open_image(path) as image:
        # Pillow turns a TIFF by itself.
        turned = _read_orientation(image) in (5, 6, 7, 8) and image.format != 'TIFF'
        return (image.width, image.height) if turned else (image.height, image.width)


def _to_rgb(image: Image.Image) -> Image.Image:
    # Pillow would clip deeper values instead of scaling them.
    """Convert any mode to 8-bit RGB."""
    if image.mode.startswith('I;16') or (image.mode == 'I' and np.asarray(image).max() > 255):
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif image.mode == 'F' and (values := np.asarray(image)).max() <= 1:
        image = Image.fromarray(values * 255 + 0.5)
    if image.mode in ('RGBA', 'LA', 'PA') or 'transparency' in image.info:
        # What lies under a transparent pixel is arbitrary; a web page would show white.
        white = Image.new('RGBA', image.size, 'white')
        image = Image.alpha_composite(white, image.convert('RGBA'))
    return image if image.mode == 'RGB' else image.convert('RGB')


def _to_upright_bgr(opened: Image.Image, annotated_size: tuple[int, int] | None) -> np.ndarray:
    opened.load()
    image, orientation = _to_rgb(opened), _read_orientation(opened)
    # Orientations from 5 on swap the sides, so the annotated size shows which way was meant.
    annotated_unturned = orientation >= 5 and annotated_size == image.size[::-1] != image.size
    if orientation in _EXIF_TRANSPOSES and not annotated_unturned:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
    pixels = np.frombuffer(bytearray(image.tobytes('raw', 'BGR')), dtype=np.uint8)
    return pixels.reshape(image.height, image.width, 3)


def convert_to_bgr(image: Image.Image, name: str) -> np.ndarray:
    """Convert an open Pillow image to the array that `read_bgr` would return for its file.

    Args:
        image: The image.
        name: What to call it in an error message.
    """
    _check_size(name, *image.size)
    try:
        return _to_upright_bgr(image, annotated_size=None)
    except (AssertionError, AttributeError) as error:
        raise UnreadableImageError.of(name, 'was closed before it was loaded', _REPLACE) from error
    except (OSError, ValueError) as error:
        raise UnreadableImageError.of(name, f'cannot be decoded ({error})', _REPLACE) from error


def read_bgr(
    path: str,
    annotated_size: tuple[int, int] | None = None,
    stored: ByteRange | bytes | None = None,
    min_side: int | None = None,
) -> np.ndarray:
    """Decode an image and turn it upright.

    Args:
        path: The image's file. With `stored`, it only names the image in error messages.
        annotated_size: The (height, width) that the annotations give. If that is the size before
            turning, the annotations were made on the stored pixels, and the image stays as stored.
        stored: The encoded image, or its position in a shard.
        min_side: Allow a JPEG to be decoded at a reduced size, with no side shorter than this.

    Returns:
        A uint8 array of shape (H, W, 3), in BGR order as OpenMMLab expects.

    Raises:
        UnreadableImageError: If the image is missing, damaged, too large or too narrow.
    """
    with _open_image(path, stored) as opened:
        if min_side:
            opened.draft(None, (min_side, min_side))
        return _to_upright_bgr(opened, annotated_size)
