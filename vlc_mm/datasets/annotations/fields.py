"""Checks on the single fields of a record.

Each takes `where`, which names the file and the record, and raises an `InputError` that begins
with it.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vlc_mm.errors import InputError

Box = tuple[float, float, float, float]
Span = tuple[int, int]

MAX_TEXT_CHARACTERS = 2000
TRAINING_SPLITS = ('train', 'restval')
# The first of each is the documented name, and wins over the others.
IMAGE_NAMES = ('image', 'img_path', 'image_path', 'file_name', 'filename', 'filepath', 'file_path',
               'image_name', 'image_file', 'img', 'file', 'path')  # fmt: skip
CAPTION_NAMES = ('caption', 'text', 'captions', 'sentence', 'description', 'comment', 'txt')


@contextmanager
def expecting(where: str, layout: str) -> Iterator[None]:
    """Turn a missing or mistyped field into an `InputError` that describes the `layout`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        problem = f'{error} is missing' if isinstance(error, KeyError) else error
        raise InputError(f'{where}: {problem}. Expected {layout}.') from error


def number_entries(path: Path, noun: str, entries: Iterable) -> Iterator[tuple[str, Any]]:
    """Yield `(where, entry)` for a list read from `path`, where `where` is 'PATH, NOUN INDEX'."""
    return ((f'{path}, {noun} {index}', entry) for index, entry in enumerate(entries))


def get_field(row: dict, names: tuple[str, ...], where: str) -> Any:
    """Return the value under `names[0]`, or else under the one synonym in `names` that is there."""
    present = [name for name in names if name in row]
    if not present:
        raise InputError(f'{where} has no "{names[0]}", only {list(row)}. Add it, or rename one.')
    if len(present) > 1 and present[0] != names[0]:
        raise InputError(f'{where} has both {present[:2]}. Rename the right one to "{names[0]}".')
    return row[present[0]]


def get_split(row: dict) -> str:
    """Return a row's optional `split` as text, or ''. A fold's number, even 0, is a name too."""
    split = row.get('split')
    return '' if split is None else str(split).strip()


def get_first_keys(entries: object) -> set:
    """Return the keys of the first entry of a list of dicts, or an empty set for anything else."""
    first = entries[0] if isinstance(entries, list) and entries else None
    return set(first) if isinstance(first, dict) else set()


def check_text(text: Any, where: str) -> str:
    """Return `text`, which must be a string that is not blank."""
    if isinstance(text, str) and text.strip():
        return text
    problem = 'is empty' if text is None or isinstance(text, str) else f'is {text!r}, not a string'
    raise InputError(f'{where}: the text {problem}. Write one, or remove the record.')


def check_image(image: Any, where: str) -> str:
    """Return an image's path, stripped and with forward slashes."""
    if not isinstance(image, str) or not image.strip():
        raise InputError(f'{where}: the image is {image!r}. Give its path as a string.')
    return image.strip().replace('\\', '/')


def check_image_pair(images: Any, where: str) -> list[str]:
    """Return the paths of a left and a right image, from a list of exactly two."""
    if not isinstance(images, list) or len(images) != 2:
        raise InputError(f'{where}: the images are {images!r}. Give [LEFT, RIGHT].')
    return [check_image(image, where) for image in images]


def check_png_name(name: Any, where: str) -> str:
    """Return an image's path, adding the `.png` that Winoground and KiloGram leave off."""
    return check_image(name, where).removesuffix('.png') + '.png'


def check_box(values: Any, where: str, corners: bool = False) -> Box:
    """Return a finite box with a positive area, as (x1, y1, x2, y2).

    Args:
        values: [x, y, width, height], or with `corners` [x1, y1, x2, y2].
        where: The file and the record.
        corners: Whether `values` are corners already.
    """
    layout = '[x1, y1, x2, y2]' if corners else '[x, y, width, height]'
    try:
        # A string of four digits would unpack too.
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


def check_span(span: Any, text: str, where: str) -> Span:
    """Return (start, end), which must be a non-empty range of the characters of `text`."""
    with expecting(where, 'a span of [start, end] in characters'):
        start, end = span
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text)):
        raise InputError(
            f'{where}: the span {span} is not within the text, which has {len(text)} characters. '
            'Give [start, end] in characters.'
        )
    return start, end


def check_segmentation(segmentation: Any, where: str) -> list | dict | None:
    """Return COCO polygons or a run-length encoding, or None if there is no mask.

    Polygons of fewer than three points cover nothing, and are dropped.
    """
    if not segmentation:
        return None
    if isinstance(segmentation, dict) and {'size', 'counts'} <= set(segmentation):
        return segmentation
    with suppress(TypeError, ValueError):
        if all(isinstance(polygon, list) and len(polygon) % 2 == 0 for polygon in segmentation):
            return [list(map(float, points)) for points in segmentation if len(points) >= 6] or None
    raise InputError(
        f"{where}: the segmentation is not in COCO's form. Give [[x1, y1, x2, y2, ...], ...] or "
        '{"size": [height, width], "counts": ...}.'
    )


def check_answer(value: Any, where: str) -> str:
    """Return an answer as text. It may be a string, a number, a boolean or `{"answer": ...}`."""
    value = value['answer'] if isinstance(value, dict) else value
    if isinstance(value, bool):
        return 'yes' if value else 'no'
    # A table's export writes 2 as 2.0, and a gap as NaN.
    if isinstance(value, int | float) and math.isfinite(value):
        value = str(value).removesuffix('.0')
    return check_text(value, where).strip()


def check_choices(row: dict, where: str) -> dict[str, Any]:
    """Return those of a multiple-choice question's `choices` and `gt_choice` that `row` gives."""
    if (choices := row.get('choices')) is None:
        return {}
    if not isinstance(choices, list) or len(choices) < 2:
        raise InputError(f'{where}: the choices are {choices!r}. Give a list of two or more.')
    fields: dict[str, Any] = {'choices': [check_answer(choice, where) for choice in choices]}
    if (index := row.get('correct_choice_idx')) is not None:
        if isinstance(index, bool) or index not in range(len(choices)):
            raise InputError(
                f'{where}: correct_choice_idx is {index!r}. Give a number from 0 to '
                f'{len(choices) - 1}.'
            )
        fields['gt_choice'] = int(index)
    return fields
