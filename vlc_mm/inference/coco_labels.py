"""Writes grounding results as a COCO annotation file, for `vlc-mm ground --coco`.

The file has these keys:

- `categories` has one entry for each text, in the order given.
- `images` lists every readable image, including those in which nothing was found. `width` and
  `height` are measured after EXIF rotation. `file_name` is relative to the folder of the COCO file,
  so you can move the file and the images together. However, `file_name` is absolute if that
  folder's path contains a symbolic link and the image is outside the folder.
- `annotations` has one entry for each object, with `bbox` as [x, y, width, height], `area`, and a
  `score` from 0 to 1. With `--masks`, `segmentation` contains polygons around the object's mask,
  with any holes filled. Otherwise it is an empty list.

In a COCO file, a category with no box in an image counts as absent. Every image must therefore be
searched for every text, and a manifest with different texts for different images raises an error.
Use `--json` for such a manifest. It is also an error to give two texts that vlc_mm's dataset reader
would treat as the same category, such as "Dog" and "dog".

The COCO file is written atomically at the end of the run. It replaces an earlier file from this
command, including any edits that you made to that file. The command raises an error instead of
overwriting any other file.

During the run, the labels are appended to a hidden file, such as `.labels.json.HASH.progress`, in
the same folder. They are not kept in memory. If the run is interrupted, repeat the command to
resume. Images that have changed are labeled again. The run starts over if the weights, texts or
settings differ. A run with `--json` or `--out` also starts over, because a resumed run would print
or draw only the remaining images.
"""

import glob
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np

from vlc_mm import __version__
from vlc_mm.datasets.annotations.categories import fold_name
from vlc_mm.engine.digests import compute_digest
from vlc_mm.errors import InputError
from vlc_mm.files import atomic_write_output, check_output, get_file_signature
from vlc_mm.inference.model import InferenceModel
from vlc_mm.inference.objects import BoxFilter
from vlc_mm.inference.queries import Query, get_image_name
from vlc_mm.inference.results import Box, Grounding, decode_masks_within

# It is part of the progress file's name, so a file of another version is never read.
PROGRESS_VERSION = 1
# How every file from here begins. No other file is ever replaced.
_OPENING = b'{"info": {"description": "Model-labelled by vlc-mm ground"'
# Masks come from a grid of patches, so tracing them at a greater size would add no detail.
_TRACED_SIDE = 1024
_OUTLINE_TOLERANCE = 0.002  # How far a polygon may stray, as a fraction of the outline's length.


def _name_file(image: str, folder: str) -> str:
    """Return the `file_name` that leads from the absolute `folder` to `image`."""
    if os.pardir in Path(image).parts:  # After a link, `..` does not undo the part before it.
        image = os.path.join(os.path.realpath(os.path.dirname(image)), os.path.basename(image))
    path = Path(image).absolute()
    if path.is_relative_to(folder) or os.path.realpath(folder) == folder:
        with suppress(ValueError):  # They may be on two drives.
            path = Path(os.path.relpath(path, folder))
    return path.as_posix()


def _trace_polygons(mask: np.ndarray, size: tuple[int, int]) -> list[np.ndarray]:
    """Outline each part of a mask, as points `(N, 2)` in an image of (height, width) `size`.

    COCO keeps run lengths for crowds, and Label Studio reads none. A polygon has no holes.
    """
    # Marking the corners of the mask's pixels makes an outline run round them, not through them.
    corners = cv2.dilate(np.pad(mask, (0, 1)).astype(np.uint8), np.ones((2, 2), np.uint8))
    polygons = []
    for outline in cv2.findContours(corners, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        points = cv2.approxPolyDP(outline, _OUTLINE_TOLERANCE * cv2.arcLength(outline, True), True)
        points = points if len(points) > 2 else outline
        polygons.append(points[:, 0] * np.divide(size, mask.shape)[::-1])
    return polygons


def _annotate(box: Box, mask: np.ndarray | None, size: tuple[int, int]) -> dict[str, Any]:
    """Return the geometry of one annotation. CVAT needs `segmentation` even if it is empty."""
    left, top, right, bottom = (round(edge, 2) for edge in box)
    width, height = round(right - left, 2), round(bottom - top, 2)
    area, polygons = width * height, []
    if mask is not None:
        rectangle = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        polygons = _trace_polygons(mask, size) or [rectangle]
        area = sum(cv2.contourArea(points.astype(np.float32)) for points in polygons)
    segmentation = [points.round(2).ravel().tolist() for points in polygons]
    bbox = [left, top, width, height]
    return dict(bbox=bbox, area=round(area, 2), iscrowd=0, segmentation=segmentation)


def _write_list(file: BinaryIO, key: str, entries: Iterable[dict]) -> int:
    """Write one key of the file's object, numbering its entries from 1. Return their count."""
    count = 0
    file.write(f',\n"{key}": ['.encode())
    for count, entry in enumerate(entries, 1):
        file.write(f'{"," if count > 1 else ""}\n{json.dumps({"id": count, **entry})}'.encode())
    file.write(b'\n]')
    return count


def _check_target(target: str, inputs: Iterable[str]) -> None:
    check_output(target, inputs)
    path = Path(target).expanduser()
    if path.suffix.lower() != '.json':
        raise InputError(f'Cannot write {target}. Name a file that ends with .json.')
    with suppress(FileNotFoundError), path.open('rb') as file:
        if file.read(len(_OPENING)) not in (b'', _OPENING):
            raise InputError(
                f'{target} exists, and was not written by this command. Choose another name, or '
                'delete it.'
            )


class CocoWriter:
    """Collects the results of every text on every image, and writes them to one file.

    Args:
        target: The COCO file. It is checked now, before any work is done.
        queries: What to label. An image or a text that is given twice counts once.
        with_masks: Whether to give each object its polygons.
        inputs: The other paths that the command reads.

    Attributes:
        texts: The categories' names.
        queries: Each image with each text, one image after another.

    Raises:
        InputError: If `target` is unsuitable, the images have different texts, or two texts are
            one category.
    """

    def __init__(
        self, target: str, queries: Sequence[Query], with_masks: bool, inputs: Sequence[str] = ()
    ) -> None:
        paths = dict.fromkeys(get_image_name(query.images[0]) for query in queries)
        _check_target(target, [*inputs, *paths])
        path = Path(target).expanduser()
        if os.pardir in path.parts:
            path = path.parent.resolve() / path.name
        self._target, self._with_masks = path.absolute(), with_masks
        self._file_names = {path: _name_file(path, str(self._target.parent)) for path in paths}
        self.texts = list(dict.fromkeys(query.text for query in queries))
        spellings: dict[str, str] = {}
        for text in map(str, self.texts):
            if (first := spellings.setdefault(fold_name(text), text)) != text:
                raise InputError(
                    f'{first!r} and {text!r} would be read back as one category, with each object '
                    'twice. Give only one of them.'
                )
        self.queries = self._order_queries(queries)
        self._offsets: dict[str, int] = {}  # Where each file name's line is in the progress file.
        self._pending: list[Grounding] = []

    def _get_file_name(self, query: Query) -> str:
        return self._file_names[get_image_name(query.images[0])]

    def _order_queries(self, queries: Sequence[Query]) -> list[Query]:
        by_image: dict[str, dict[str | None, Query]] = {}
        for query in queries:
            by_image.setdefault(self._get_file_name(query), {}).setdefault(query.text, query)
        for name, by_text in by_image.items():
            if missing := [text for text in self.texts if text not in by_text]:
                raise InputError(
                    f'{name} is not asked for {missing[0]!r}, and a COCO file would say that it '
                    'has none. Give the phrases with --text, or write --json instead.'
                )
        return [by_text[text] for by_text in by_image.values() for text in self.texts]

    @contextmanager
    def record(self, inference_model: InferenceModel, limits: BoxFilter) -> Iterator[None]:
        """Open the progress file of these settings, and remove it if the block succeeds."""
        model = inference_model.model
        settings = (
            *(PROGRESS_VERSION, self.texts, self._with_masks, limits),
            *(getattr(model, 'arguments', None), getattr(model, 'min_score', None)),
            *(inference_model.transforms, inference_model.precision),
        )
        name = f'.{self._target.name}.{compute_digest(*settings, model=model)}.progress'
        path = self._target.with_name(name)
        with self._reporting_write_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._progress = path.open('a+b')
        try:
            self._read_progress()
            yield
        finally:
            with suppress(OSError):  # What could not be written has been reported.
                self._progress.close()
                if not path.stat().st_size:
                    path.unlink()
        for file in path.parent.glob(f'.{glob.escape(self._target.name)}.{"?" * 16}.progress'):
            file.unlink(missing_ok=True)

    @contextmanager
    def _reporting_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f'{self._target} cannot be written ({error.strerror}). Mend that, and run the '
                'command again to go on.'
            ) from error

    def _read_progress(self) -> None:
        """Find the images that are labeled and have not changed since."""
        paths = {name: path for path, name in self._file_names.items()}
        offset = self._progress.seek(0)
        for line in self._progress:
            if not line.endswith(b'\n'):  # The run was killed as it wrote this.
                self._progress.truncate(offset)
                break
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                name = entry['image']['file_name']
                if entry['signature'] == get_file_signature(paths[name]):
                    self._offsets[name] = offset
            offset += len(line)

    def list_remaining(self) -> list[Query]:
        """List the queries of the images that have no labels yet.

        The last image that has is among them, so that unreadable images are never all there is.
        """
        done = self._offsets.keys() - list(self._offsets)[-1:]
        return [query for query in self.queries if self._get_file_name(query) not in done]

    def add(self, result: Grounding) -> None:
        """Take the result of the next of `queries` whose image is readable."""
        self._pending = [result] if result.text == self.texts[0] else [*self._pending, result]
        if len(self._pending) < len(self.texts):
            return
        path, (height, width) = get_image_name(result.image), result.recipe.size
        image = dict(file_name=self._file_names[path], width=width, height=height)
        entry = dict(image=image, signature=get_file_signature(path), objects=self._list_objects())
        line = f'{json.dumps(entry)}\n'.encode()
        with self._reporting_write_errors():
            self._progress.write(line)
            self._progress.flush()
        self._offsets[self._file_names[path]] = self._progress.tell() - len(line)

    def _list_objects(self) -> list[dict]:
        objects = []
        for category_id, result in enumerate(self._pending, 1):
            masks = decode_masks_within(result, _TRACED_SIDE) if self._with_masks else None
            for index, (box, score) in enumerate(zip(result.boxes, result.scores, strict=True)):
                mask = None if masks is None else masks[index]
                geometry = _annotate(box, mask, result.recipe.size)
                objects.append(dict(category_id=category_id, **geometry, score=round(score, 4)))
        return objects

    def _read_entries(self) -> Iterator[dict]:
        for name in dict.fromkeys(self._file_names.values()):
            if name in self._offsets:
                self._progress.seek(self._offsets[name])
                yield json.loads(self._progress.readline())

    def write(self) -> tuple[int, int]:
        """Write the COCO file, whole or not at all. Return its numbers of images and boxes."""
        annotations = (
            dict(image_id=image_id, **annotation)
            for image_id, entry in enumerate(self._read_entries(), 1)
            for annotation in entry['objects']
        )
        with atomic_write_output(self._target) as file:
            file.write(_OPENING + f', "version": "{__version__}"}},\n"licenses": []'.encode())
            _write_list(file, 'categories', (dict(name=t, supercategory='') for t in self.texts))
            num_images = _write_list(file, 'images', (e['image'] for e in self._read_entries()))
            num_boxes = _write_list(file, 'annotations', annotations)
            file.write(b'}\n')
        return num_images, num_boxes
