"""Turns a file's boxes into corners in pixels, and refuses a file that is in another convention."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.fields import Box
from vlc_mm.errors import InputError

BOX_FORMATS = {
    'xywh': '[x, y, width, height]',
    'xyxy': '[x1, y1, x2, y2]',
    'cxcywh': '[centre x, centre y, width, height]',
}
BOX_UNITS = {
    'pixels': 'pixels',
    'fraction': 'fractions of the image',
    'percent': 'percent of the image',
}
# COCO's own boxes overshoot by a pixel or so.
_MAX_OVERSHOOT_PIXELS = 2.0
_MAX_FRACTION = 1.05
_MAX_JUDGED_RECORDS = 1000
# Fewer misfits than this share are taken for faulty rows, whatever else would fit them.
_MIN_MISFIT_SHARE = 0.1
_MIN_DISTINCT_BOXES = 10
# Stands in for the size of an unreadable image, so that relative boxes can still be checked.
_NOMINAL_SIZE = (1000, 1000)

Size = tuple[int, int]


class Convention(NamedTuple):
    """What a box's four numbers mean: a key of `BOX_FORMATS`, and one of `BOX_UNITS`."""

    format: str
    units: str

    def __str__(self) -> str:
        return f'{BOX_FORMATS[self.format]} in {BOX_UNITS[self.units]}'

    def to_corners(self, values: Box, size: Size | None) -> Box:
        """Return (x1, y1, x2, y2) in the pixels of an image of this (height, width)."""
        x, y, right, bottom = values
        if self.format == 'xywh':
            right, bottom = x + right, y + bottom
        elif self.format == 'cxcywh':
            x, y, right, bottom = x - right / 2, y - bottom / 2, x + right / 2, y + bottom / 2
        if self.units == 'pixels':
            return x, y, right, bottom
        whole = 100 if self.units == 'percent' else 1
        height, width = (side / whole for side in size or _NOMINAL_SIZE)
        return x * width, y * height, right * width, bottom * height

    def find_fault(self, values: Box, corners: Box) -> str | None:
        """Say what is wrong with a box, whatever its image. `corners` is from `to_corners`."""
        if corners[2] <= corners[0] or corners[3] <= corners[1]:
            return 'has no area'
        is_tiny = max(values) <= _MAX_FRACTION and any(value % 1 for value in values)
        if is_tiny and self.units != 'fraction':
            return 'seems to be in fractions of the image'
        return None

    def find_misfit(self, values: Box, size: Size | None) -> str | None:
        """Say why a box cannot be in this convention, or return None if it can."""
        corners = self.to_corners(values, size)
        size = size or (None if self.units == 'pixels' else _NOMINAL_SIZE)
        is_outside = clip(corners, size)[1] > _MAX_OVERSHOOT_PIXELS
        return self.find_fault(values, corners) or ('lies outside' if is_outside else None)


def check_convention(box_format: Any, box_units: Any) -> None:
    """Raise an `InputError` unless each of a data set's two settings is None or a known name."""
    settings = ('box_format', box_format, BOX_FORMATS), ('box_units', box_units, BOX_UNITS)
    for name, value, choices in settings:
        if value not in (None, *choices):
            raise InputError(f'{name} is {value!r}. Choose one of {", ".join(choices)}.')


def clip(box: Box, size: Size | None) -> tuple[Box, float]:
    """Return the part of an xyxy box inside its image, and the most that a side was moved.

    The distance is infinite if nothing of the box is inside.
    """
    height, width = size or (math.inf, math.inf)
    x1, y1, x2, y2 = box
    clipped = max(x1, 0.0), max(y1, 0.0), min(x2, width), min(y2, height)
    if clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
        return clipped, math.inf
    return clipped, max(-x1, -y1, x2 - width, y2 - height, 0.0)


def clip_box(box: Box, size: Size, expression: Record) -> Box:
    """Clip a box that slightly overshoots its image.

    Args:
        box: (x1, y1, x2, y2) in pixels.
        size: The image's (height, width).
        expression: The record that the box belongs to, for error messages.

    Raises:
        InputError: If the box lies further outside, or within the first pixel.
    """
    clipped, overshoot = clip(box, size)
    if overshoot > _MAX_OVERSHOOT_PIXELS:
        fault = f'lies outside {expression.image}, which is {size[1]} x {size[0]}'
    elif max(box) <= 1 < min(size):
        fault = 'seems to be in fractions of the image'
    else:
        return clipped
    raise InputError(
        f'{expression.where}: the box from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, {box[3]:g}) '
        f'{fault}. Correct it, or set box_format and box_units to what its numbers mean.'
    )


def _show(values: Box) -> str:
    return f'[{", ".join(f"{value:g}" for value in values)}]'


def _advise(stated: Convention, *others: Convention) -> str:
    """Name the settings that turn one convention into each other one, and `check-data`'s flags."""
    sentences = []
    for other in others:
        pairs = zip(('format', 'units'), stated, other, strict=True)
        changes = {name: new for name, old, new in pairs if new != old}
        settings = ' and '.join(f'box_{name}={new!r}' for name, new in changes.items())
        flags = ' '.join(f'--box-{name} {new}' for name, new in changes.items())
        sentences.append(f'For {other}, set {settings} (check-data: {flags}).')
    return ' '.join(sentences)


class _SizedBox(NamedTuple):
    values: Box
    size: Size | None
    record: Record


def _count_misfits(boxes: list[_SizedBox], convention: Convention) -> int:
    return sum(convention.find_misfit(box.values, box.size) is not None for box in boxes)


def _list_fitting(boxes: list[_SizedBox], units: Iterable[str], tolerance: int) -> list[Convention]:
    """Return the conventions in these units under which at most `tolerance` boxes do not fit."""
    candidates = (Convention(format, unit) for unit, format in product(units, BOX_FORMATS))
    return [other for other in candidates if _count_misfits(boxes, other) <= tolerance]


def _refuse_if_another_fits(boxes: list[_SizedBox], stated: Convention) -> None:
    misfits = [box for box in boxes if stated.find_misfit(box.values, box.size)]
    if len(misfits) < _MIN_MISFIT_SHARE * len(boxes):
        return
    # The right convention may still leave a few faulty rows.
    fitting = _list_fitting(boxes, BOX_UNITS, tolerance=len(misfits) // 10)
    if not fitting:
        return
    fitting = [c for c in fitting if c.units == stated.units] or fitting
    values, size, record = misfits[0]
    fault = stated.find_misfit(values, size)
    if fault == 'lies outside':
        fault += f' {record.image}' + (f', which is {size[1]} x {size[0]}' if size else '')
    raise InputError(
        f'{record.where}: the box {_show(values)} {fault}. Of the {len(boxes):,} box(es) checked, '
        f'{len(misfits):,} cannot be {stated}, and the file fits another convention. '
        + _advise(stated, *fitting)
    )


def _refuse_percent(boxes: list[_SizedBox], stated: Convention) -> None:
    """Percent pass for pixels, but leave all but the top left corner of each photo empty."""
    sizes = {box.values: box.size for box in boxes if box.size}
    chance = math.prod(min(100 / side, 1) for size in sizes.values() for side in size)
    if len(sizes) < _MIN_DISTINCT_BOXES or chance > 1e-6:
        return
    if fitting := _list_fitting(boxes, ['percent'], tolerance=0):
        raise InputError(
            f'{boxes[0].record.where}: no number in this box or the others checked is above 100, '
            f'though the photos are larger. {_advise(stated, *fitting)} If they are pixels, set '
            "box_units='pixels'."
        )


def _judge(records: Sequence[Record], stated: Convention, source: AnnotationSource) -> None:
    """Note the convention that is assumed, and raise an `InputError` if the boxes belie it."""
    boxes = [
        _SizedBox(values, source.find_size(record), record)
        for record in records[:: len(records) // _MAX_JUDGED_RECORDS + 1]
        for values in record.all_boxes
    ]
    source.note(f'boxes are read as {stated}; box_format and box_units change that.', warn=False)
    _refuse_if_another_fits(boxes, stated)
    if source.box_units is None:
        _refuse_percent(boxes, stated)
    corners = Convention('xyxy', stated.units)
    is_doubtful = source.box_format is None and stated.format == 'xywh'
    has_many = len({box.values for box in boxes}) >= _MIN_DISTINCT_BOXES
    if is_doubtful and has_many and not _count_misfits(boxes, corners):
        source.note(
            f'every box checked could also be two corners. {_advise(stated, corners)} To confirm '
            "that they are not, set box_format='xywh'."
        )


def _convert(record: Record, convention: Convention, source: AnnotationSource) -> bool:
    """Convert a record's boxes in place, and return whether it still says anything."""
    size = record.size
    if convention.units != 'pixels' and (size := source.find_size(record)) is None:
        record.size = size = _NOMINAL_SIZE  # If the image turns up later, its size will not match.

    def convert(values: Box) -> Box | None:
        corners = convention.to_corners(values, size)
        if source.mends_boxes and (corners[0] == corners[2] or corners[1] == corners[3]):
            source.count('box(es) have no area, and are left out', record.where)
            return None
        if fault := convention.find_fault(values, corners):
            raise InputError(f'{record.where}: the box {_show(values)} {fault}. Give {convention}.')
        if source.mends_boxes:
            clipped, overshoot = clip(corners, size)
            if _MAX_OVERSHOOT_PIXELS < overshoot < math.inf:
                source.count('box(es) reach outside their image, and are clipped', record.where)
                return clipped
        return corners

    had_targets = bool(record.boxes or record.phrases)
    if record.boxes:
        record.boxes = list(filter(None, map(convert, record.boxes))) or None
        record.box = record.boxes[0] if record.boxes and len(record.boxes) == 1 else None
    if record.phrases:
        record.phrases = [(span, box) for span, raw in record.phrases if (box := convert(raw))]
    if record.crowds:
        record.crowds = list(filter(None, map(convert, record.crowds)))
    record.box_format = 'xyxy'
    # A category must stay, even with no usable box, or it would count as absent.
    return bool(record.boxes or record.phrases or record.categories) or not had_targets


def convert_boxes(records: list[Record], source: AnnotationSource) -> list[Record]:
    """Return the usable records, with their boxes as (x1, y1, x2, y2) in pixels.

    Faulty records are reported to `source`.

    Raises:
        InputError: If the boxes as a whole do not fit their convention, and do fit another.
    """
    units = source.box_units or 'pixels'
    conventions = {name: Convention(source.box_format or name, units) for name in BOX_FORMATS}
    groups: dict[Convention, list[Record]] = {}
    for record in records:
        if record.all_boxes:
            groups.setdefault(conventions[record.box_format], []).append(record)
    for convention, group in groups.items():
        _judge(group, convention, source)
    usable = []
    for record in records:
        try:
            if _convert(record, conventions[record.box_format], source):
                usable.append(record)
        except InputError as error:
            source.report(str(error))
    return usable
