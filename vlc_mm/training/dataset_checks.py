"""Checks one data set's records, texts, boxes and images, for `vlc-mm check-data`."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from mmpretrain.datasets import BaseDataset
from tqdm import tqdm

from vlc_mm.datasets import GroundingDataset, ImageCaptionDataset
from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.fields import order_by_place
from vlc_mm.datasets.annotations.reading import stream_records
from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.images import image_path, verify_image
from vlc_mm.datasets.index import open_index
from vlc_mm.datasets.photo_sets import PhotoSet
from vlc_mm.datasets.records import RecordDataset, get_image_paths
from vlc_mm.errors import InputError
from vlc_mm.text.odd_texts import find_unknown_texts, lacks_latin
from vlc_mm.training.data_search import find_image_root

_CHUNK_SIZE = 1024
_MAX_THREADS = 8
_MAX_NAMED = 10
# The arguments of `verify_image`: a path, the annotated size, and the image's place in a shard.
_Image = tuple[str, Any, Any]


@dataclass
class DataReport:
    """What `check_data` found in one data set.

    Attributes:
        source: The file, or the config's stage and file.
        task: What it was checked for, such as 'captions' or 'grounding'.
        layout: The format that was read, or the type of the data set.
        samples: The number of usable records.
        images: The number of distinct images.
        boxes: The number of boxes that were read in the usable records.
        problems: A message for each record or image that cannot be used as it was meant.
        notes: How the data is divided, what was assumed, what training would leave out or cut,
            what could not be checked, and which photos are both trained on and scored.
    """

    source: str
    task: str
    layout: str = ''
    samples: int = 0
    images: int = 0
    boxes: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_image_problems(count: int, get_image: Callable[[int], _Image]) -> list[str]:
    """Decode images, and return why any cannot be loaded.

    Small ones are decoded in a few threads and large ones singly, which bounds the memory.
    """
    problems: dict[int, str] = {}

    def is_settled(index: int, only_if_small: bool = True) -> bool:
        try:
            return verify_image(*get_image(index), only_if_small=only_if_small)
        except InputError as error:
            problems[index] = str(error)
            return True

    bar = tqdm(desc='Decoding', total=count, leave=False, disable=None)
    with bar, ThreadPoolExecutor(min(_MAX_THREADS, (os.cpu_count() or 1) + 2)) as pool:
        for start in range(0, count, _CHUNK_SIZE):
            chunk = range(start, min(start + _CHUNK_SIZE, count))
            for index, settled in zip(chunk, list(pool.map(is_settled, chunk)), strict=True):
                if not settled:
                    is_settled(index, only_if_small=False)
                bar.update()
    return [problems[index] for index in sorted(problems)]


class DatasetCheck:
    """Fills in the report of one data set. Each `check_*` method returns the photos that it has.

    Args:
        report: The report. The methods raise `InputError` for a fault that ends the check.
        decode: Whether to decode the images.
        tokenizer: The model's tokenizer, if it is known.
        searches_images: Whether to look for the images near the annotation file.
    """

    def __init__(
        self, report: DataReport, decode: bool, tokenizer: Any = None, searches_images: bool = False
    ) -> None:
        self.report, self.decode = report, decode
        self.tokenizer, self.searches_images = tokenizer, searches_images
        self.sources: list[AnnotationSource] = []
        self._num_foreign_texts = 0

    def _check_texts(self, texts: Iterable[tuple[str, str]]) -> None:
        """Name the `(where, text)` pairs that the model cannot read, or may well be unable to."""
        if self.tokenizer is not None:
            self.report.problems += (
                f'{where}: the model knows no word of {text[:60]!r}. Translate the text, or use a '
                'model for its language.'
                for where, text in find_unknown_texts(self.tokenizer, texts)
            )
            return
        for where, text in (pair for pair in texts if lacks_latin(pair[1])):
            self._num_foreign_texts += 1
            if self._num_foreign_texts <= _MAX_NAMED:
                self.report.notes.append(
                    f'{where}: an English model may know no word of {text[:60]!r}. Checking a '
                    "config tries its model's tokenizer, once that is on this disk."
                )

    def _list_row_problems(self) -> None:
        """Add the sources' problems to those found so far, in the order of the rows."""
        listed = (chain(source.problems, source.odd_texts) for source in self.sources)
        problems = dict.fromkeys(chain(*listed, self.report.problems))
        self.report.problems = sorted(problems, key=order_by_place)
        layouts = ', '.join(dict.fromkeys(source.layout for source in self.sources))
        self.report.layout = layouts or self.report.layout
        if (unnamed := self._num_foreign_texts - _MAX_NAMED) > 0:
            self.report.notes.append(f'{unnamed:,} more text(s) have no Latin letter.')

    def _locate_images(self, data: FileDataset, names: Sequence[str]) -> bool:
        """Point a data set at a nearby folder, and return whether it needed that."""
        file = Path(data.ann_file)
        if not self.searches_images or not file.is_file():
            return False
        if any(os.path.isfile(image_path(data.image_root, name)) for name in names):
            return False
        # A user who skips the images may not have them, so a few namesakes prove nothing.
        if root := find_image_root(file, names, min_share=0 if self.decode else 0.5):
            data.data_prefix['img_path'] = root
            self.report.notes.append(f'the images are in {root}; to train, set data_prefix to it.')
        return bool(root)

    def _check_images(self, images: Iterable[tuple[str, Any]], remedy: str) -> None:
        """Count and decode images, given as pairs of a path and an annotated size or None."""
        distinct = list(dict.fromkeys(images))
        self.report.images = len({path for path, _ in distinct})
        if not self.decode or not distinct:
            return
        # Beside faulty rows, whose images may well exist, a few missing ones are listed singly.
        is_listed = self.report.problems and len(distinct) <= _MAX_NAMED
        if not is_listed and not any(os.path.isfile(path) for path, _ in distinct):
            raise InputError(f'No image exists, from {distinct[0][0]} on. {remedy}')
        problems = find_image_problems(len(distinct), lambda index: (*distinct[index], None))
        self.report.problems += dict.fromkeys(problems)

    def _read_captions(self, source: AnnotationSource) -> Iterator[Record]:
        self.sources.append(source)
        texts = []
        for record in stream_records(source):
            texts.append((record.where, record.text))
            if len(texts) == _CHUNK_SIZE:
                self._check_texts(texts)
                texts.clear()
            yield record
        self._check_texts(texts)

    def check_captions(self, data: ImageCaptionDataset) -> PhotoSet:
        """Check captions. Their index stays in the cache, for the job to use."""
        source = data.make_source()
        source.lists_problems = True
        try:
            index = data.index = open_index(source, data.texts_per_image, self._read_captions)
            if not self.sources:  # The index was there, but it does not know the rows' lines.
                deque(self._read_captions(source), maxlen=0)
        finally:
            self._list_row_problems()
        data.report_omissions()
        data.log_notes(source.list_notes())
        data.select_rows()
        _, firsts = np.unique(index.column('photo')[data.rows], return_index=True)
        self.report.samples, self.report.images = len(data), len(firsts)
        if self.decode:
            sampled = [index[row] for row in range(0, len(index), len(index) // 100 + 1)]
            self._locate_images(data, [pair.image for pair in sampled if not pair.stored])
            data.require_images()
            firsts.sort()

            def get_image(place: int) -> _Image:
                sample = data.get_data_info(int(firsts[place]))
                return sample['img_path'], None, sample.get('img_stored')

            self.report.problems += find_image_problems(len(firsts), get_image)
        return PhotoSet.from_captions(data)

    def _keep_indices(self, data: Any, samples: list) -> list:
        """Return the samples that a data set's `indices` keep, and count them."""
        indices = data._indices
        kept = samples
        if isinstance(indices, int):
            kept = samples[:indices] if indices >= 0 else samples[indices:]
        elif indices is not None:
            kept = [samples[index] for index in indices if -len(samples) <= index < len(samples)]
        if len(kept) < len(samples):
            self.report.notes.append(f'indices keeps {len(kept):,} of {len(samples):,} samples.')
        self.report.samples = len(kept)
        return kept

    def check_grounding(self, data: GroundingDataset) -> PhotoSet:
        """Check expressions, and that their boxes lie inside their images."""
        report = self.report
        records, problems, layout = data.check_expressions()
        # The images of the faulty rows, too, show that the folder is the right one.
        has_images = any(data._sizes.values())
        if not has_images and self._locate_images(data, [record.image for record in records]):
            records, problems, layout = data.check_expressions()  # Now with the images' sizes.
        if not records and not problems:
            problems = [f'{report.source} holds no records. Check the file and the split.']
        report.problems, report.layout = problems, layout or report.layout
        self._check_texts((record.where, record.text) for record in records)
        self._list_row_problems()
        records = self._keep_indices(data, records)
        paths = [image_path(data.image_root, record.image) for record in records]
        counts = [len(set(record.all_boxes)) for record in records]
        report.boxes = sum(counts)
        absent = {path for path in set(paths) if not os.path.isfile(path)}
        rows = zip(counts, paths, records, strict=True)
        if unchecked := sum(n for n, path, record in rows if path in absent and not record.size):
            report.notes.append(
                f'{unchecked:,} of {report.boxes:,} box(es) may lie outside their images, which '
                'were not found, and whose sizes the file does not state.'
            )
        sizes = (record.size for record in records)
        self._check_images(zip(paths, sizes, strict=True), data.missing_remedy)
        return PhotoSet.from_paths(paths)

    def _read_records(self, data: RecordDataset) -> list[dict]:
        self.sources = data.checked_sources = []
        return data.checked_records()

    def check_records(self, data: RecordDataset) -> PhotoSet:
        """Check the records of any other task, such as questions."""
        try:
            records = self._read_records(data)
            paths = [get_image_paths(record)[0] for record in records] * self.searches_images
            if self._locate_images(data, [os.path.relpath(p, data.image_root) for p in paths]):
                records = self._read_records(data)
            self.report.problems += data.list_unlabelled(records)
            texts = ((record['where'], record.get(data.text_key)) for record in records)
            self._check_texts((where, text) for where, text in texts if isinstance(text, str))
        finally:
            self._list_row_problems()
        paths = list(chain.from_iterable(map(get_image_paths, self._keep_indices(data, records))))
        self._check_images(((path, None) for path in paths), data.missing_remedy)
        return PhotoSet.from_paths(paths)

    def check_classes(self, data: BaseDataset) -> PhotoSet:
        """Check one of MMPretrain's classification data sets, such as ImageNet."""
        self.report.task = 'classification'
        try:
            data.full_init()
        except (OSError, RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f'{self.report.source} cannot be read ({error}). Expected a folder of images for '
                'each class, or meta/SPLIT.txt with an image and its class number on each line.'
            ) from error
        self.report.samples, classes = len(data), len(data.CLASSES or ())
        paths: list[str] = []
        for sample in map(data.get_data_info, range(len(data))):
            paths += filter(None, [sample.get('img_path')])
            label = sample.get('gt_label')
            if classes and isinstance(label, int) and not 0 <= label < classes:
                self.report.problems.append(
                    f'{data.ann_file}: {sample.get("img_path")} has the class {label}. Give one '
                    f'from 0 to {classes - 1}.'
                )
        self._check_images(((path, None) for path in paths), 'Check data_root and data_prefix.')
        return PhotoSet.from_paths(paths)
