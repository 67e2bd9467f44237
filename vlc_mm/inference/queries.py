"""Turns what a user gives (paths, folders, manifests, PIL images, arrays) into queries."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from PIL import Image

from vlc_mm.datasets.formats import Record
from vlc_mm.datasets.images import IMAGE_SUFFIXES, bgr_of, read_bgr
from vlc_mm.datasets.manifests import MANIFEST_SUFFIXES, read_manifest
from vlc_mm.errors import InputError
from vlc_mm.files import visible_files

ImageInput = str | os.PathLike | Image.Image | np.ndarray
ImageInputs = ImageInput | Sequence[ImageInput]
Texts = str | Sequence[str] | None
# Pillow needs a plugin for these. Without it they are named as unreadable, not passed over.
_PHONE_SUFFIXES = ('.heic', '.heif', '.jfif')
# Pillow reads an opened file at first use, and two threads may hold the same image.
_ONE_LOADS = Lock()


@dataclass(frozen=True, slots=True)
class Query:
    """`where` is its place in a manifest, and `id` what the manifest calls it."""

    images: tuple[ImageInput, ...]
    text: str | None = None
    where: str = ''
    id: Any = None

    @classmethod
    def of(cls, row: Record, text: str | None = None) -> 'Query':
        own = row.fields.get('id', row.fields.get('question_id'))
        return cls(row.images, row.text if text is None else text, row.where, own)


def name_of(photo: ImageInput) -> str:
    return os.fspath(photo) if isinstance(photo, str | os.PathLike) else '(in memory)'


def read_photo(photo: ImageInput) -> np.ndarray:
    """Upright BGR pixels."""
    if isinstance(photo, np.ndarray):
        return bgr_of(Image.fromarray(photo), name_of(photo))
    if isinstance(photo, Image.Image):
        with _ONE_LOADS:
            return bgr_of(photo, name_of(photo))
    return read_bgr(os.fspath(photo))


def checked_photo(photo: Any) -> ImageInput:
    if isinstance(photo, str | os.PathLike):
        return os.path.expanduser(photo)
    if isinstance(photo, np.ndarray):
        shaped = photo.ndim == 2 or (photo.ndim == 3 and photo.shape[2] in (3, 4))
        if photo.dtype != np.uint8 or not shaped or not photo.size:
            raise InputError(
                f'An image is {photo.dtype} of shape {photo.shape}. Give uint8 RGB, of shape '
                '(height, width, 3).'
            )
    elif not isinstance(photo, Image.Image):
        kind = type(photo).__name__
        raise InputError(f'An image is a {kind}. Give a path, a PIL image or an RGB array.')
    elif not min(photo.size):
        raise InputError('An image has no pixels. Check how it was cropped.')
    return photo


def is_manifest(item: Any) -> bool:
    return isinstance(item, str) and item.lower().endswith(MANIFEST_SUFFIXES)


def _is_folder(item: Any) -> bool:
    return isinstance(item, str) and os.path.isdir(item)


def _items(given: Any) -> list[ImageInput] | None:
    """The members of a list, or None for one photo, folder or manifest."""
    if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim == 4):
        return [*map(checked_photo, given)]
    return None


def images_in(folder: str) -> list[str]:
    found = [
        os.path.join(place, name)
        for place, names in visible_files(folder)
        for name in names
        if name.lower().endswith((*IMAGE_SUFFIXES, *_PHONE_SUFFIXES))
    ]
    if not found:
        raise InputError(f'The folder {folder} holds no images. Check the path.')
    return found


def _texts(texts: Texts, reads_text: bool) -> list:
    if texts is None and reads_text:
        raise InputError('No text is given. Give one, or a manifest that has a text in each row.')
    listed = list(texts) if isinstance(texts, list | tuple) else [texts]
    if reads_text and (others := [text for text in listed if not isinstance(text, str)]):
        raise InputError(f'A text is {others[0]!r}. Give a string.')
    return listed


def _expanded(item: ImageInput, texts: Texts, reads_text: bool, root: str | None) -> list[Query]:
    if is_manifest(item) and not _is_folder(item):
        own = reads_text and texts is None
        rows = read_manifest(Path(str(item)), root, with_text=own)
        return [Query.of(*both) for both in product(rows, _texts(texts, reads_text and not own))]
    photos: Sequence[ImageInput] = images_in(str(item)) if _is_folder(item) else [item]
    return [Query((photo,), text) for photo, text in product(photos, _texts(texts, reads_text))]


@dataclass(frozen=True)
class Request:
    """`single` asks for one result and not a list. `listed` says that the caller counts on one
    result for each place of a list."""

    queries: list[Query]
    single: bool
    listed: bool
    folders: tuple[Any, ...] = ()

    @property
    def paths(self) -> list[str]:
        photos = (photo for query in self.queries for photo in query.images)
        return [*self.folders, *(photo for photo in photos if isinstance(photo, str))]


def _stands_for_many(item: Any) -> bool:
    return _is_folder(item) or is_manifest(item)


def request(
    images: ImageInputs, texts: Texts, reads_text: bool, root: str | None = None
) -> Request:
    """Two lists go together place by place. Otherwise each image meets each text."""
    items, several = _items(images), isinstance(texts, list | tuple)
    if items is None:
        item = checked_photo(images)
        queries, many = _expanded(item, texts, reads_text, root), _stands_for_many(item)
        return Request(queries, not (many or several), not many, (item,) * _is_folder(item))
    each = _matched(items, texts) if several else [texts] * len(items)
    pairs = zip(items, each, strict=True)
    queries = [query for item, text in pairs for query in _expanded(item, text, reads_text, root)]
    folders = tuple(filter(_is_folder, items))
    return Request(queries, False, not any(map(_stands_for_many, items)), folders)


def _matched(items: Sequence, others: Any) -> Sequence:
    if len(items) != len(others):
        raise InputError(
            f'The lists have {len(items)} and {len(others)} entries. Make them equally long, or '
            'give a single one for all.'
        )
    return others


def _namesakes(left: str, right: str) -> list[tuple[str, str]]:
    names = [{os.path.relpath(path, side) for path in images_in(side)} for side in (left, right)]
    if alone := sorted(names[0] ^ names[1]):
        raise InputError(
            f'{alone[0]} is in only one of {left} and {right}. Give both folders the same file '
            'names, or list the pairs in a manifest.'
        )
    return [(os.path.join(left, name), os.path.join(right, name)) for name in sorted(names[0])]


def pair_request(
    left: ImageInputs,
    right: ImageInputs | None,
    texts: Texts,
    root: str | None,
    reads_text: bool = True,
) -> Request:
    """A manifest alone; two folders, paired by name; or lists, where a single one serves all."""
    if right is None:
        if _items(left) is not None or not is_manifest(manifest := checked_photo(left)):
            raise InputError('One image is given. Give two and a sentence, or a manifest of pairs.')
        rows = read_manifest(
            Path(str(manifest)), root, with_text=reads_text and texts is None, paired=True
        )
        every = product(rows, _texts(texts, texts is not None))
        return Request([Query.of(row, text) for row, text in every], False, False)
    sides: list[Any] = [checked_photo(s) if _items(s) is None else _items(s) for s in (left, right)]
    folders = tuple(filter(_is_folder, sides))
    if len(folders) == 2:
        sides = [*map(list, zip(*_namesakes(*sides), strict=True))]
    sides = [images_in(side) if _is_folder(side) else side for side in sides]
    sentences = _texts(texts, reads_text)
    columns = [*sides, sentences if isinstance(texts, list | tuple) else texts]
    lists = [column for column in columns if isinstance(column, list)]
    places = lists[0] if lists else [None]
    full = [_matched(places, c) if isinstance(c, list) else [c] * len(places) for c in columns]
    queries = [Query((one, other), text) for one, other, text in zip(*full, strict=True)]
    return Request(queries, not lists, not folders, folders)
