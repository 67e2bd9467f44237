"""What readers return, and the checks on each field. `where` names a file and a record in it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vlc_mm.datasets.images import ByteRange
from vlc_mm.errors import InputError

Box = tuple[float, float, float, float]
Span = tuple[int, int]

IMAGE_SUFFIXES = ('.jpg', '.jpeg', '.png', '.webp', '.bmp', '.gif', '.tif', '.tiff', '.avif')
MAX_TEXT_CHARACTERS = 2000
TRAINING_SPLITS = ('train', 'restval')


@dataclass(slots=True)
class Caption:
    """`stored` is the image's place in a larger file, or its bytes where it has no one place."""

    image: str
    text: str
    url: str = ''
    split: str = ''
    stored: ByteRange | bytes | None = None


@dataclass(frozen=True, slots=True)
class Expression:
    """A text with a `box` for the whole of it, boxes for `phrases` (character spans), or both.

    `size` is the image's (height, width) where the file states it.
    """

    where: str
    image: str
    text: str
    box: Box | None
    phrases: list[tuple[Span, Box]] = field(default_factory=list)
    size: tuple[int, int] | None = None
    segmentation: list | dict | None = None

    def __post_init__(self) -> None:
        if len(self.text) > MAX_TEXT_CHARACTERS:
            raise InputError(
                f'{self.where}: the text has {len(self.text)} characters, and the limit is '
                f'{MAX_TEXT_CHARACTERS}. Shorten it, or remove the record.'
            )


@contextmanager
def expecting(where: str, layout: str) -> Iterator[None]:
    """Turn a missing or mistyped field into a message."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        problem = f'{error} is missing' if isinstance(error, KeyError) else error
        raise InputError(f'{where}: {problem}. Expected {layout}.') from error


def checked_text(text: Any, where: str) -> str:
    if isinstance(text, str) and text.strip():
        return text
    problem = 'is empty' if text is None or isinstance(text, str) else f'is {text!r}, not a string'
    raise InputError(f'{where}: the text {problem}. Write one, or remove the record.')


def checked_image(image: Any, where: str) -> str:
    if not isinstance(image, str) or not image.strip():
        raise InputError(f"{where}: the image is {image!r}. Give the image file's path.")
    return image.strip().replace('\\', '/')


def checked_box(values: Any, where: str, corners: bool = False) -> Box:
    """xyxy from [x, y, width, height], or from [x1, y1, x2, y2] with `corners`."""
    layout = '[x1, y1, x2, y2]' if corners else '[x, y, width, height]'
    try:
        left, top, right, bottom = map(float, () if isinstance(values, str) else values)
    except (TypeError, ValueError):
        raise InputError(f'{where}: the box is {values!r}. Give four numbers, {layout}.') from None
    if not corners:
        right, bottom = left + right, top + bottom
    if not math.isfinite(left + top + right + bottom):
        raise InputError(f'{where}: the box {values} is not finite. Give {layout} in pixels.')
    if right <= left or bottom <= top:
        raise InputError(f'{where}: the box {values} has no area. Give {layout} in pixels.')
    return left, top, right, bottom


def checked_span(span: Any, text: str, where: str) -> Span:
    start, end = span
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text)):
        raise InputError(
            f'{where}: the span {span} is not within the text, which has {len(text)} characters. '
            'Give [start, end] in characters.'
        )
    return start, end


def checked_segmentation(segmentation: Any, where: str) -> list | dict | None:
    """COCO's polygons or run-length encoding. Polygons of under three points cover nothing."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict) and {'size', 'counts'} <= set(segmentation):
        return segmentation
    if isinstance(segmentation, list) and all(
        isinstance(polygon, list) and len(polygon) % 2 == 0 for polygon in segmentation
    ):
        return [[*map(float, polygon)] for polygon in segmentation if len(polygon) >= 6] or None
    raise InputError(
        f"{where}: the segmentation is not in COCO's form. Give [[x1, y1, x2, y2, ...], ...] or "
        '{"size": [height, width], "counts": ...}.'
    )
