"""Decodes images, for training and inference alike.

An image is rotated upright according to its orientation tag, and boxes refer to the rotated image.
Any failure to read an image raises an `UnreadableImageError`. Pillow's global settings and its list
of formats are never changed.
"""

import io
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from vlc_mm.datasets.pixels import convert_to_rgb, to_bgr_array
from vlc_mm.errors import UnreadableImageError

HEIC_SUFFIXES = ('.heic', '.heif')
IMAGE_SUFFIXES = (
    *('.jpg', '.jpeg', '.png', '.webp', '.bmp', '.gif', '.tif', '.tiff', '.avif'),
    *HEIC_SUFFIXES,
)
MAX_PIXELS = 250_000_000  # A 200-megapixel phone photo has 201,326,592.
# Above this, only JPEG, PNG and HEIC are read, and models get them at a quarter of their size.
_MAX_FULL_SIZE_PIXELS = 100_000_000
_REDUCTION = 4
# Up to this, a lack of memory is not the image's fault, and several may be decoded at once.
_MAX_SMALL_PIXELS = 16_000_000
# `Image.open` refuses 200 megapixels, and its limit is shared with every other library.
_LARGE_FORMATS = {b'\xff\xd8\xff': JpegImageFile, b'\x89PN': PngImageFile}
_HEIC_BRANDS = (b'heic', b'heix', b'heim', b'heis', b'hevc', b'hevx', b'mif1', b'msf1')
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


class Photo(NamedTuple):
    """A decoded, upright image.

    Attributes:
        pixels: A uint8 BGR array of shape (H, W, 3), which may be smaller than `size`.
        size: The (height, width) of the whole image, in whose pixels boxes are measured.
    """

    pixels: np.ndarray
    size: tuple[int, int]


def image_path(root: str, name: str) -> str:
    """Join an annotation's image name to the image folder `root`.

    Of a name that starts with a Windows drive or share, the longest tail that exists under `root`
    is used.
    """
    if name[1:3] == ':/' or (name.startswith('//') and not os.path.isfile(name)):
        parts = list(filter(None, name.split('/'))) or ['']
        tails = ('/'.join(parts[start:]) for start in range(1, len(parts)))
        name = next((tail for tail in tails if os.path.isfile(os.path.join(root, tail))), parts[-1])
    return os.path.normpath(os.path.join(root, name))


def _check_size(path: str, width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    if width * height > max_pixels:
        limit = f'{max_pixels:,} pixels'
    elif max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        limit = f'{MAX_ASPECT_RATIO} to 1'
    else:
        return
    reason = f'is {width} x {height}, which is above the limit of {limit}'
    raise UnreadableImageError.of(path, reason, _RESIZE)


def _find_opener(path: str, file: BinaryIO) -> Callable[[BinaryIO], Image.Image] | None:
    """Return the class that reads a JPEG, PNG or HEIC file, or None for any other format."""
    header = file.read(64)
    file.seek(0)
    # AVIF, which Pillow reads itself, uses the same container and sometimes the same brand.
    if header[4:8] != b'ftyp' or header[8:12] not in _HEIC_BRANDS or b'avif' in header:
        return _LARGE_FORMATS.get(header[:3])
    try:
        from pi_heif import HeifImageFile  # It rotates the image, and resets the EXIF tag.
    except ImportError:
        reason = 'is in HEIC format, which needs pi-heif'
        raise UnreadableImageError.of(path, reason, 'Run pip install pi-heif') from None
    return HeifImageFile


@contextmanager
def _open_header(path: str, file: BinaryIO) -> Iterator[Image.Image]:
    """Open an image of an acceptable size, and blame a large one if memory then runs out."""
    opener = _find_opener(path, file)
    with opener(file) if opener else Image.open(file) as image:
        width, height = image.size
        _check_size(path, width, height, MAX_PIXELS if opener else _MAX_FULL_SIZE_PIXELS)
        try:
            yield image
        except MemoryError:
            if width * height <= _MAX_SMALL_PIXELS:
                raise
            reason = f'is {width} x {height}, which is too large for the free memory'
            raise UnreadableImageError.of(path, reason, _RESIZE) from None


@contextmanager
def _open_image(path: str, stored: ByteRange | bytes | None = None) -> Iterator[Image.Image]:
    """Open an image of an acceptable size. A decoding error in the block is translated too."""
    try:
        data = stored.read() if isinstance(stored, ByteRange) else stored
        with (
            open(path, 'rb') if data is None else io.BytesIO(data) as file,
            _open_header(path, file) as image,
        ):
            yield image
    except (UnreadableImageError, MemoryError):
        raise
    except FileNotFoundError:
        remedy = "Check the dataset's data_root and data_prefix"
        raise UnreadableImageError.of(path, 'does not exist', remedy) from None
    except Image.DecompressionBombError:
        reason = f'is above the limit of {_MAX_FULL_SIZE_PIXELS:,} pixels'
        raise UnreadableImageError.of(path, reason, _RESIZE) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError.of(path, 'cannot be decoded (not an image)', _REPLACE) from None
    except Exception as error:  # A damaged file can make a decoder raise nearly anything.
        reason = f'cannot be decoded ({" ".join(str(error).split())})'  # libheif adds newlines.
        raise UnreadableImageError.of(path, reason, _REPLACE) from error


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


def _load(opened: Image.Image, name: str) -> None:
    """Decode the pixels, and warn if the 8 bits that Pillow keeps of 16-bit colour are unused."""
    is_deep_colour = opened.mode in ('RGB', 'RGBA') and re.search(
        ';16[BLN]', str(getattr(opened, 'tile', ''))
    )
    opened.load()
    if is_deep_colour and np.max(opened.getextrema()[:3]) < 16:
        warnings.warn(
            f'The image {name} is nearly black: its colours use 12 or fewer of their 16 bits. '
            'Convert it to 8 bits.',
            stacklevel=1,
        )


def _find_turn(
    opened: Image.Image, stored_size: tuple[int, int], annotated_size: tuple[int, int] | None
) -> tuple[Image.Transpose | None, tuple[int, int]]:
    """Return how to turn a loaded image of (width, height), and its (height, width) after that."""
    orientation, (width, height) = _read_orientation(opened), stored_size
    if orientation not in (5, 6, 7, 8):
        return _EXIF_TRANSPOSES.get(orientation), (height, width)
    # These orientations swap the sides, so the annotated size shows which way was meant.
    if annotated_size == (height, width) != (width, height):
        return None, (height, width)
    return _EXIF_TRANSPOSES[orientation], (width, height)


def _decode(
    opened: Image.Image,
    name: str,
    annotated_size: tuple[int, int] | None = None,
    min_side: int | None = None,
    may_reduce: bool = False,
) -> Photo:
    def get_reduction() -> int:
        is_huge = opened.width * opened.height > _MAX_FULL_SIZE_PIXELS
        return _REDUCTION if may_reduce and is_huge else 1

    full_size = opened.size
    if get_reduction() > 1:
        min_side = min_side or min(full_size) // _REDUCTION
    is_draft = min_side and opened.draft(None, (min_side, min_side))
    _load(opened, name)
    turn, size = _find_turn(opened, full_size if is_draft else opened.size, annotated_size)
    image = convert_to_rgb(opened, get_reduction())
    return Photo(to_bgr_array(image if turn is None else image.transpose(turn)), size)


def convert_to_bgr(image: Image.Image, name: str) -> np.ndarray:
    """Convert an open Pillow image to the array that `read_bgr` would return for its file.

    Args:
        image: The image.
        name: What to call it in an error message.
    """
    _check_size(name, *image.size)
    try:
        return _decode(image, name).pixels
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
        return _decode(opened, path, annotated_size, min_side).pixels


def read_photo(
    path: str,
    annotated_size: tuple[int, int] | None = None,
    stored: ByteRange | bytes | None = None,
    min_side: int | None = None,
) -> Photo:
    """Decode an image like `read_bgr`, but one above 100 megapixels at a quarter of its size."""
    with _open_image(path, stored) as opened:
        return _decode(opened, path, annotated_size, min_side, may_reduce=True)


def require_annotated_size(
    path: str, size: tuple[int, int], annotated_size: tuple[int, int] | None
) -> None:
    """Raise an `UnreadableImageError` if the annotations state another (height, width)."""
    if annotated_size and annotated_size != size:
        height, width = annotated_size
        reason = f'is {size[1]} x {size[0]}, but was annotated at {width} x {height}'
        remedy = 'Use the original photos, or scale the annotations to match'
        raise UnreadableImageError.of(path, reason, remedy)


def verify_image(
    path: str,
    annotated_size: tuple[int, int] | None = None,
    stored: ByteRange | bytes | None = None,
    only_if_small: bool = False,
) -> bool:
    """Raise what loading an image would raise, in as little memory as its format allows.

    Args:
        path: As for `read_bgr`.
        annotated_size: The (height, width) that it must have.
        stored: As for `read_bgr`.
        only_if_small: Do not decode an image that needs more memory than a 16-megapixel PNG.

    Returns:
        Whether it was decoded.
    """
    with _open_image(path, stored) as opened:
        full_size = opened.size
        # At an eighth of its size, a JPEG is still read to its end.
        is_draft = opened.draft(None, (1, 1))
        width, height = full_size if opened.info.get('progressive') else opened.size
        if only_if_small and width * height > _MAX_SMALL_PIXELS:
            return False
        _load(opened, path)
        convert_to_rgb(opened.crop((0, 0, 1, 1)))
        _, size = _find_turn(opened, full_size if is_draft else opened.size, annotated_size)
    require_annotated_size(path, size, annotated_size)
    return True
