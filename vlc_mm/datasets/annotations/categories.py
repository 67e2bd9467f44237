"""Makes grounding records of a detection file: each category's name becomes a text.

A format yields a record for each category that a photo has. The absent categories far outnumber
those, so they are drawn later, for the photos that a data set takes.
"""

import random
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.coco import unite_masks
from vlc_mm.datasets.annotations.fields import Box, get_flag, parse_box
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.datasets.identity import digest
from vlc_mm.errors import InputError


class Instance(NamedTuple):
    """One object in a photo, with its box as the file gives it."""

    name: str
    box: Box
    is_crowd: bool = False
    mask: list | dict | None = None


def read_label_map(label_map: Any) -> dict[str, str]:
    """Return each category's name by its id, from a dict, a list, or a JSON file of either."""
    names = read_json(Path(label_map)) if isinstance(label_map, str | Path) else label_map
    names = dict(enumerate(names)) if isinstance(names, list | tuple) else names
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(
            f'label_map is {label_map!r}, which does not give a name to each id. Give '
            '{"0": "person", ...}, a list of names, or a JSON file of either.'
        )
    return {str(key): name for key, name in names.items()}


def is_crowd(annotation: dict) -> bool:
    """Return whether an object is marked as a crowd, or as a region to ignore."""
    return bool(get_flag(annotation, 'iscrowd') or get_flag(annotation, 'ignore'))


@lru_cache(4096)
def fold_name(name: str) -> str:
    """Return what is equal for all spellings of one category's name."""
    words = unicodedata.normalize('NFKC', name).casefold().replace('_', ' ').split()
    return ''.join(filter(str.isprintable, ' '.join(words))).rstrip('. ')


def name_category(source: AnnotationSource, where: str, label: Any, name: Any = None) -> str:
    """Return the text for a category: what the label map calls it, or else its own name.

    Args:
        source: Has the label map.
        where: The file and the record.
        label: The category's id, or its name if the file has no ids.
        name: Its name in the file, if it has one.
    """
    label = str(label).removesuffix('.0')  # A table's export writes 2 as 2.0.
    if not name and label.strip() in ('', 'None', 'nan'):
        raise InputError(f'{where}: the category is empty. Write its name, or remove the record.')
    own_name = name or ('' if label.lstrip('-').isdigit() else label)
    text = source.label_map.get(label) or source.label_map.get(str(name)) or str(own_name)
    if not (text := ' '.join(text.replace('_', ' ').split())):
        raise InputError(
            f"{where}: the category {label} has no name. Set the data set's label_map to "
            'the names of the categories, or to a JSON file of {"0": "person", ...}.'
        )
    # Otherwise "Dog" would be taught as absent from a photo with a "dog".
    return source.spellings.setdefault(fold_name(text), text)


def make_records(photo: Record, instances: Iterable[Instance]) -> Iterator[Record]:
    """Yield a record for each category in a photo, or one with no box if the photo has none.

    Args:
        photo: What the records share: all but their text, boxes and mask. `categories` is set.
        instances: Its objects.
    """
    groups: dict[str, list[Instance]] = {}
    for instance in instances:
        groups.setdefault(instance.name, []).append(instance)
    for name, group in (groups or {name: [] for name in photo.categories[:1]}).items():
        objects = [instance for instance in group if not instance.is_crowd]
        yield replace(
            photo,
            text=name,
            where=f'{photo.where}, {name!r}',
            boxes=[instance.box for instance in objects],
            crowds=[instance.box for instance in group if instance.is_crowd] or (),
            segmentation=unite_masks([instance.mask for instance in objects]),
        )


class Detections:
    """Gathers the objects of a file that has no list of its categories, and so is read whole."""

    def __init__(self, source: AnnotationSource) -> None:
        self.source = source
        self.photos: dict[tuple[str, str], tuple[Record, list[Instance]]] = {}

    def add(self, photo: Record, objects: list[tuple[Any, Any, Any, bool]]) -> None:
        """Add some of a photo's objects, each as its label, name or None, box, and `is_crowd`."""
        source, where = self.source, photo.where
        instances = [
            Instance(name_category(source, where, label, name), parse_box(box, where), crowd)
            for label, name, box, crowd in objects
        ]
        first, earlier = self.photos.setdefault((photo.image, photo.split), (photo, []))
        if not earlier:
            first.box_format = photo.box_format
        earlier += instances

    def make_records(self) -> Iterator[Record]:
        """Yield the records of all the photos. The label map's names are categories too."""
        names = {name_category(self.source, 'label_map', label) for label in self.source.label_map}
        names.update(instance.name for _, group in self.photos.values() for instance in group)
        categories = tuple(sorted(names))
        for photo, instances in self.photos.values():
            photo.categories = categories
            yield from make_records(photo, instances)


def _covers(boxes: Sequence[Box], area: float) -> bool:
    """Return whether the union of xyxy boxes has at least this area."""
    areas = [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in boxes]
    if max(areas) >= area or sum(areas) < area:
        return max(areas) >= area
    # The boxes' edges cut the image into cells, each of which is wholly in a box or outside all.
    corners = np.array(boxes)
    xs, ys = np.unique(corners[:, ::2]), np.unique(corners[:, 1::2])
    is_covered = np.zeros((len(ys) - 1, len(xs) - 1), dtype=bool)
    columns, rows = xs.searchsorted(corners[:, ::2]), ys.searchsorted(corners[:, 1::2])
    for (left, right), (top, bottom) in zip(columns, rows, strict=True):
        is_covered[top:bottom, left:right] = True
    return bool(np.diff(ys) @ is_covered @ np.diff(xs) >= area)


def choose_categories(
    records: Sequence[Record],
    source: AnnotationSource,
    negatives: int | None,
    min_area: float,
    keep_crowds: bool,
) -> Iterator[Record]:
    """Yield the categories that are present in each photo, and then some that are absent.

    Args:
        records: What `make_records` gave, with boxes in pixels.
        source: Knows the images' sizes, and counts what is left out.
        negatives: How many absent categories to draw for a photo; None for all. The draw depends
            on the photo's name alone, so every rank and every run makes the same one.
        min_area: Leave out a category whose boxes cover less than this fraction of the photo.
        keep_crowds: Keep a category of which the photo has only crowds.
    """
    photos: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        photos.setdefault((record.image, record.split), []).append(record)
    for group in photos.values():
        photo = group[0]
        size = source.find_size(photo) if min_area else None
        present = [record for record in group if record.boxes != [] or record.crowds]
        for record in present:
            if record.boxes == [] and not keep_crowds:
                source.count('text(s) have only a crowd, and are left out', record.where)
            elif record.boxes and size and not _covers(record.boxes, min_area * size[0] * size[1]):
                omission = f'text(s) cover less than min_area={min_area}, and are left out'
                source.count(omission, record.where)
            elif record.boxes is not None:
                yield record
        names = {record.text for record in present}
        absent = [name for name in photo.categories if name not in names]
        if negatives is not None and negatives < len(absent):
            absent = random.Random(digest(photo.image)).sample(absent, negatives)
        shared: dict[str, Any] = dict(size=photo.size, boxes=(), categories=photo.categories)
        yield from (Record(photo.image, n, photo.where, photo.split, **shared) for n in absent)
