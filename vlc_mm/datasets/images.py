"""Opens photos. A photo is turned upright by its EXIF tag, and boxes refer to it as turned."""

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
_MEND = 'Replace it, or remove its records'
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ByteRange(NamedTuple):
    """Where an image's bytes lie inside a larger file."""

    file: str
    offset: int
    size: int

    def read(self) -> bytes:
        with open(self.file, 'rb', buffering=0) as file:
            file.seek(self.offset)
            return file.read(self.size)


def image_path(root: str, name: str) -> str:
    """Of a path that starts with a Windows drive, the longest end that exists under `root`."""
    if name[1:3] == ':/':
        parts = name.split('/')
        ends = ('/'.join(parts[start:]) for start in range(1, len(parts)))
        name = next((end for end in ends if os.path.isfile(os.path.join(root, end))), parts[-1])
    return os.path.normpath(os.path.join(root, name))


def _refuse_extreme_size(path: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        limit = f'{MAX_PIXELS:,} pixels'
    elif max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        limit = f'{MAX_ASPECT_RATIO} to 1'
    else:
        return
    reason = f'is {width} x {height}, which is above the limit of {limit}'
    raise UnreadableImageError.of(path, reason, 'Resize it, or remove its records')


@contextmanager
def _opened(path: str, stored: ByteRange | bytes | None = None) -> Iterator[Image.Image]:
    try:
        data = stored.read() if isinstance(stored, ByteRange) else stored
        with Image.open(path if data is None else io.BytesIO(data)) as image:
            _refuse_extreme_size(path, *image.size)
            yield image
    except (UnreadableImageError, MemoryError):
        raise
    except FileNotFoundError:
        remedy = "Check the data set's data_root and data_prefix"
        raise UnreadableImageError.of(path, 'does not exist', remedy) from None
    except Image.DecompressionBombError:
        reason = f'is above the limit of {MAX_PIXELS:,} pixels'
        raise UnreadableImageError.of(path, reason, 'Resize it, or remove its records') from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError.of(path, 'cannot be decoded (not an image)', _MEND) from None
    except Exception as error:  # A damaged file can make a decoder raise nearly anything.
        raise UnreadableImageError.of(path, f'cannot be decoded ({error})', _MEND) from error


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata does not spoil the pixels.
        return 1


def upright_size(path: str) -> tuple[int, int]:
    """(height, width), from the header alone."""
    with _opened(path) as image:
        # Pillow turns a TIFF by itself.
        turned = _orientation(image) in (5, 6, 7, 8) and image.format != 'TIFF'
        return (image.width, image.height) if turned else (image.height, image.width)


def _as_rgb(image: Image.Image) -> Image.Image:
    # Pillow would clip deeper values instead of scaling them.
    if image.mode.startswith('I;16') or (image.mode == 'I' and np.asarray(image).max() > 255):
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif image.mode == 'F' and (values := np.asarray(image)).max() <= 1:
        image = Image.fromarray(values * 255 + 0.5)
    if image.mode in ('RGBA', 'LA', 'PA') or 'transparency' in image.info:
        # What lies under a transparent pixel is arbitrary; a web page would show white.
        white = Image.new('RGBA', image.size, 'white')
        image = Image.alpha_composite(white, image.convert('RGBA'))
    return image if image.mode == 'RGB' else image.convert('RGB')


def _upright_bgr(opened: Image.Image, stated_size: tuple[int, int] | None = None) -> np.ndarray:
    opened.load()
    image, orientation = _as_rgb(opened), _orientation(opened)
    annotated_unturned = orientation >= 5 and stated_size == image.size[::-1] != image.size
    if orientation in _TURNS and not annotated_unturned:
        image = image.transpose(_TURNS[orientation])
    pixels = np.frombuffer(bytearray(image.tobytes('raw', 'BGR')), dtype=np.uint8)
    return pixels.reshape(image.height, image.width, 3)


def bgr_of(image: Image.Image, name: str) -> np.ndarray:
    """What `read_bgr` would give for the file of an image that is already open."""
    _refuse_extreme_size(name, *image.size)
    try:
        return _upright_bgr(image)
    except (AssertionError, AttributeError) as error:
        raise UnreadableImageError.of(name, 'was closed before it was loaded', _MEND) from error
    except (OSError, ValueError) as error:
        raise UnreadableImageError.of(name, f'cannot be decoded ({error})', _MEND) from error


def read_bgr(
    path: str,
    stated_size: tuple[int, int] | None = None,
    stored: ByteRange | bytes | None = None,
    min_side: int | None = None,
) -> np.ndarray:
    """Pixels `(H, W, 3)` in OpenMMLab's channel order.

    Annotations made on the stored pixels of a turned photo show it by their `stated_size`; the
    photo then stays as stored. With `min_side`, a JPEG may come smaller, but no smaller than that.
    """
    with _opened(path, stored) as opened:
        if min_side:
            opened.draft(None, (min_side, min_side))
        return _upright_bgr(opened, stated_size)
