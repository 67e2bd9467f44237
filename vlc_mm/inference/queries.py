"""Turn a user's inputs (paths, folders, manifests, PIL images, arrays and texts) into queries.

A query is the input of one prediction. `Predictor` and the command line both build theirs here.
A manifest is a JSON, JSON Lines, CSV or text file that lists images, with or without texts.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vlc_mm.datasets.formats import Record
from vlc_mm.datasets.images import IMAGE_SUFFIXES, Photo, convert_to_bgr, read_photo
from vlc_mm.datasets.manifests import read_manifest
from vlc_mm.errors import InputError, UnreadableImageError
from vlc_mm.files import is_manifest, list_files

ImageInput = str | os.PathLike | Image.Image | np.ndarray
ImageInputs = ImageInput | Sequence[ImageInput]
Texts = str | Sequence[str] | None
# Some browsers save a JPEG as .jfif.
_SUFFIXES = (*IMAGE_SUFFIXES, '.jfif')
# Pillow loads an opened file at first use, and two threads may hold the same image.
_PIL_LOCK = Lock()


@dataclass(frozen=True, slots=True)
class Query:
    """The input of one prediction.

    Attributes:
        images: One image, or the left and the right one of a pair.
        text: The phrase, question or sentence, if the task reads one.
        where: The manifest and line that it came from, if any.
        id: Its ID in that manifest, which the result repeats.
    """

    images: tuple[ImageInput, ...]
    text: str | None = None
    where: str = ''
    id: Any = None

    @classmethod
    def from_record(cls, record: Record, text: str | None = None) -> 'Query':
        """Make the query for a manifest's row. `text`, if given, replaces the row's."""
        row_id = record.fields.get('id', record.fields.get('question_id'))
        return cls(record.images, record.text if text is None else text, record.where, row_id)

    def locate(self, message: str) -> str:
        """Prefix a message with the manifest line that the query came from, if any."""
        return f'{self.where}: {message}' if self.where else message


@dataclass(frozen=True)
class PreprocessedQuery:
    """A query whose images have been decoded and resized. A batch is a list of these.

    Attributes:
        index: The query's position among all queries.
        query: The query.
        pixels: A uint8 BGR tensor `(3, H, W)` for each of its images.
        original_size: The first image's (height, width) before resizing.
    """

    index: int
    query: Query
    pixels: tuple[Tensor, ...]
    original_size: tuple[int, ...]


@dataclass(frozen=True)
class Request:
    """The queries of one call, and the form in which the caller expects their results.

    Attributes:
        queries: The queries, in the order of the inputs.
        single: Whether the caller expects one result rather than a list.
        keeps_positions: Whether the caller listed the images itself, so that an unreadable one
            must give None rather than be left out.
        folders: The folders among the inputs.
    """

    queries: list[Query]
    single: bool
    keeps_positions: bool
    folders: list[str]

    @property
    def paths(self) -> list[str]:
        """The input folders and image files, which no output may overwrite."""
        images = (image for query in self.queries for image in query.images)
        return self.folders + [image for image in images if isinstance(image, str)]


def get_image_name(image: ImageInput) -> str:
    """Return an image's path, or '(in memory)' if it has none."""
    return os.fspath(image) if isinstance(image, str | os.PathLike) else '(in memory)'


def get_image_key(image: ImageInput) -> str | int:
    """Return what is equal for two mentions of one path, or of one image in memory."""
    return image if isinstance(image, str) else id(image)


@contextmanager
def _rewording_remedy() -> Iterator[None]:
    """An unreadable image's own advice is about a dataset's config, and here there is none."""
    try:
        yield
    except UnreadableImageError as error:
        remedy = 'Check the path' if error.reason == 'does not exist' else 'Give another image'
        raise UnreadableImageError.of(error.path, error.reason, remedy) from error


def load_photo(image: ImageInput) -> Photo:
    """Decode an image to uint8 BGR pixels `(H, W, 3)`, turned upright by its EXIF tag.

    A file above 100 megapixels is decoded at a quarter of its width and height.

    Raises:
        UnreadableImageError: If it is missing, damaged or of an extreme size.
    """
    with _rewording_remedy():
        if isinstance(image, str | os.PathLike):
            return read_photo(os.fspath(image))
        if isinstance(image, np.ndarray):
            pixels = convert_to_bgr(Image.fromarray(image), get_image_name(image))
        else:
            with _PIL_LOCK:
                pixels = convert_to_bgr(image, get_image_name(image))
    return Photo(pixels, (pixels.shape[0], pixels.shape[1]))


def check_image(image: Any) -> ImageInput:
    """Return a path as a string with `~` expanded, and a valid PIL image or array as it is."""
    if isinstance(image, str | os.PathLike):
        return os.path.expanduser(image)
    if isinstance(image, np.ndarray):
        has_image_shape = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (3, 4))
        if image.dtype != np.uint8 or not has_image_shape or not image.size:
            raise InputError(
                f'An image is {image.dtype} of shape {image.shape}. Give uint8 RGB, of shape '
                '(height, width, 3).'
            )
    elif not isinstance(image, Image.Image):
        kind = type(image).__name__
        raise InputError(f'An image is a {kind}. Give a path, a PIL image or an RGB array.')
    elif not min(image.size):
        raise InputError('An image has no pixels. Check how it was cropped.')
    return image


def _check_images(images: Any) -> Any:
    """Apply `check_image` to one input, or to each of several, which then come back as a list."""
    if _is_list(images) or (isinstance(images, np.ndarray) and images.ndim == 4):
        return [check_image(image) for image in images]
    return check_image(images)


def check_texts(texts: Any, required: bool) -> list:
    """Return the texts as a list. Unless they are `required`, no text gives `[None]`."""
    if texts is None and required:
        raise InputError('No text is given. Give one, or a manifest that has a text in each row.')
    texts = list(texts) if _is_list(texts) else [texts]
    if required and (invalid := [text for text in texts if not isinstance(text, str)]):
        raise InputError(f'A text is {invalid[0]!r}. Give a string.')
    return texts


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple)


def _is_folder(item: Any) -> bool:
    return isinstance(item, str) and os.path.isdir(item)


def _list_images(folder: str) -> list[str]:
    if images := list_files(folder, _SUFFIXES):
        return images
    raise InputError(f'The folder {folder} holds no images. Check the path.')


def _broadcast(*columns: Any) -> list[tuple]:
    """Zip lists of equal length. A column that is not a list is repeated in every row."""
    lengths = [len(column) for column in columns if _is_list(column)] or [1]
    if len(set(lengths)) > 1:
        raise InputError(
            f'The lists have {" and ".join(map(str, lengths))} entries. Make them equally long, or '
            'give one value that is not in a list.'
        )
    return list(zip(*(c if _is_list(c) else [c] * lengths[0] for c in columns), strict=True))


def _expand(
    item: Any, texts: Texts, needs_text: bool, root: str | None, paired: bool = False
) -> list[Query]:
    """Make a query for each image of `item` (an image, a folder or a manifest) with each text."""
    if is_manifest(item):
        records = read_manifest(Path(item), root, needs_text and texts is None, paired)
        overrides = check_texts(texts, required=texts is not None)
        return [Query.from_record(record, text) for record, text in product(records, overrides)]
    images = _list_images(item) if _is_folder(item) else [item]
    return [Query((image,), t) for image, t in product(images, check_texts(texts, needs_text))]


def to_request(
    images: ImageInputs, texts: Texts, needs_text: bool, root: str | None = None
) -> Request:
    """Build the queries for a task that takes one image.

    Given two lists, image i is paired with text i. Otherwise, every image is paired with every
    text.

    Args:
        images: An image, a folder, a manifest, or a list of those.
        texts: A text or a list of texts. With None, a manifest supplies them.
        needs_text: Whether the task reads a text.
        root: The folder that a manifest's paths are relative to. Default: the manifest's.
    """
    images = _check_images(images)
    rows = _broadcast(images, texts) if _is_list(images) else [(images, texts)]
    queries = [query for item, text in rows for query in _expand(item, text, needs_text, root)]
    folders = [item for item, _ in rows if _is_folder(item)]
    keeps_positions = not folders and not any(is_manifest(item) for item, _ in rows)
    single = keeps_positions and not _is_list(images) and not _is_list(texts)
    return Request(queries, single, keeps_positions, folders)


def to_product_request(paths: list[str], texts: list[str], root: str | None) -> Request:
    """Build a query for each image of `paths` with each text, one image after another.

    Args:
        paths: Images, folders and manifests.
        texts: The texts. They replace a manifest's own.
        root: As for `to_request`.
    """
    request = to_request(paths, None, False, root)
    queries = [replace(query, text=text) for query, text in product(request.queries, texts)]
    return replace(request, queries=queries)


def _pair_by_name(left: str, right: str) -> list[list[str]]:
    """List the images of two folders in the same order. Both must hold the same file names."""
    names = [{os.path.relpath(path, side) for path in _list_images(side)} for side in (left, right)]
    if unpaired := names[0] ^ names[1]:
        raise InputError(
            f'{min(unpaired)} is in only one of {left} and {right}. Give both folders the same '
            'file names, or list the pairs in a manifest.'
        )
    return [[os.path.join(side, name) for name in sorted(names[0])] for side in (left, right)]


def to_pair_request(
    left: ImageInputs,
    right: ImageInputs | None,
    texts: Texts,
    root: str | None,
    needs_text: bool = True,
) -> Request:
    """Build the queries for a task that takes two images.

    Two folders are paired by file name. Otherwise, lists and a folder's images are zipped, and a
    single image or text is used in every query.

    Args:
        left: An image, a list of images, or a folder. If `right` is None, a manifest of pairs.
        right: An image, a list of images, a folder, or None.
        texts: A text or a list of texts. With None, a manifest supplies them.
        root: The folder that a manifest's paths are relative to, or None for the manifest's.
        needs_text: Whether the task reads a text.
    """
    if right is None:
        if not is_manifest(manifest := _check_images(left)):
            raise InputError('One image is given. Give two and a sentence, or a manifest of pairs.')
        queries = _expand(manifest, texts, needs_text, root, paired=True)
        return Request(queries, single=False, keeps_positions=False, folders=[])
    sides = [_check_images(left), _check_images(right)]
    folders = [side for side in sides if _is_folder(side)]
    if len(folders) == 2:
        sides = _pair_by_name(*folders)
    sides = [_list_images(side) if _is_folder(side) else side for side in sides]
    check_texts(texts, needs_text)
    queries = [Query((first, second), text) for first, second, text in _broadcast(*sides, texts)]
    single = not any(_is_list(column) for column in (*sides, texts))
    return Request(queries, single, keeps_positions=not folders, folders=folders)
