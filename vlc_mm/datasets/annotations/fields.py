"""Checks on the single fields of a record.

Each takes `where`, which names the file and the record, and raises an `InputError` that begins
with it.
"""

import math
import re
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
_FLAGS = {**dict.fromkeys(('true', 'yes', 'y', '1', '1.0'), True),
          **dict.fromkeys(('false', 'no', 'n', '0', '0.0'), False),
          **dict.fromkeys(('', 'none', 'nan'))}  # fmt: skip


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


def order_by_place(message: str) -> tuple[str, int]:
    """Return a key that sorts messages which start with a `where` by their file and number."""
    match = re.match(r'(.*?, [a-z]+) (\d+)', message)
    return (match[1], int(match[2])) if match else ('', 0)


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


def get_flag(row: dict, key: str) -> bool | None:
    """Return a row's yes or no, or None for a gap. Anything else raises a `ValueError`."""
    if (value := row.get(key)) is None:
        return None
    if (word := str(value).strip().lower()) not in _FLAGS:
        raise ValueError(f'"{key}" is {value!r}, not true or false')
    return _FLAGS[word]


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


def parse_number(value: Any) -> float:
    """Return a number, which a table's cell may spell with a decimal comma."""
    if isinstance(value, str) and re.fullmatch(r'-?((0|\d{3,}),\d+|\d+,(\d\d?|\d{4,}))', value):
        value = value.replace(',', '.')  # In "1,234" the comma may divide thousands instead.
    return float(value)


def refuse_grouped_digits(cells: list, where: str) -> None:
    """Refuse 1,200 and 1.200 among a table's whole numbers: the mark may divide thousands."""
    texts = [cell for cell in cells if isinstance(cell, str)]
    grouped = [text for text in texts if re.fullmatch(r'[1-9]\d?[.,]\d{3}', text)]
    others = [text for text in texts if text not in grouped]
    if grouped and others and not any('.' in text for text in others):
        raise InputError(
            f'{where}: {grouped[0]} may be above a thousand, or have three decimals. Save the '
            'numbers with no thousands separator, and with two decimals at most.'
        )


def _split_numbers(text: str) -> list:
    """Return the numbers in a list, or a list of lists, as JSON, Python or NumPy prints it."""
    if '[' in text or '(' in text:
        text = re.sub(r'np\.\w+\(([^)]*)\)', r'\1', text).replace('array', '')
    groups = re.findall(r'[\[(]([^\[\]()]*)[\])]', text) or [text]
    boxes = [re.findall(r'[^\s,;\'"]+', group) for group in groups]
    return boxes[0] if len(boxes) == 1 else boxes


def parse_box(values: Any, where: str) -> Box:
    """Return a box's four finite numbers, whatever they mean. They may be written as a text."""
    try:
        numbers = _split_numbers(values) if isinstance(values, str) else values
        first, second, third, fourth = map(parse_number, numbers)
    except (TypeError, ValueError):
        raise InputError(f'{where}: the box is {values!r}. Give four numbers.') from None
    if not math.isfinite(first + second + third + fourth):
        raise InputError(f'{where}: the box {values} is not finite. Give four numbers.')
    return first, second, third, fourth


def parse_boxes(values: Any, where: str) -> list[Box]:
    """Return the boxes in a field that holds one box, or a list of any number of them."""
    entries = _split_numbers(values) if isinstance(values, str) else values
    if isinstance(entries, list) and all(isinstance(entry, list | tuple) for entry in entries):
        return [parse_box(entry, where) for entry in entries]
    return [parse_box(values, where)]


def get_spans(entry: dict, where: str) -> list:
    """Return the `tokens_positive` of an MDETR or ODVG entry, which is a list of spans."""
    spans = entry['tokens_positive']
    if not isinstance(spans, list) or not all(isinstance(span, list) for span in spans):
        raise InputError(
            f'{where}: "tokens_positive" is {spans!r}. Give a list of spans, [[start, end], ...], '
            'even for one.'
        )
    return spans


def check_span(span: Any, text: str, where: str) -> Span:
    """Return (start, end), which must be a non-empty range of the characters of `text`."""
    if not isinstance(span, list | tuple) or len(span) != 2:
        raise InputError(f'{where}: the span is {span!r}. Give [start, end] in characters.')
    if not all(re.fullmatch(r'-?\d+(\.0)?', str(edge)) for edge in span):
        raise InputError(f'{where}: the span is {span!r}. Give two whole numbers.')
    start, end = (int(float(edge)) for edge in span)
    if not 0 <= start < end <= len(text):
        raise InputError(
            f'{where}: the span {span} is not within the text, which has {len(text)} characters. '
            'Give [start, end] in characters.'
        )
    return start, end


def find_phrase(phrase: str, text: str) -> list[Span]:
    """Return each span at which a phrase occurs in a text, other than inside an English word."""
    pattern = rf'(?<![A-Za-z]){re.escape(phrase)}(?![A-Za-z])'
    return [match.span() for match in re.finditer(pattern, text)]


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
