"""The dataset of image-caption pairs for pretraining, which reads from a `CaptionIndex`."""

import copy
import logging
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import force_full_init
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.fields import MAX_TEXT_CHARACTERS
from vlc_mm.datasets.annotations.reading import expand_pattern
from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.held_out import find_held_out
from vlc_mm.datasets.images import ByteRange, image_path
from vlc_mm.datasets.index import CaptionIndex, open_index
from vlc_mm.datasets.splits import Division
from vlc_mm.errors import InputError

_MAX_DRAWS_PER_FALSE_TEXT = 100


@DATASETS.register_module()
class ImageCaptionDataset(FileDataset):
    """Image-caption pairs for pretraining, with one sample for each caption.

    Each sample also has a negative caption for image-text matching (ITM), under `false_text`. It is
    drawn from another image of this dataset, and is never one of the image's own captions. With
    `test_mode`, a sample always gets the same negative caption. In a `ConcatDataset`, a negative
    caption comes from the same dataset as its sample, so the model cannot detect it from a
    difference in writing style.

    **The index.** The first use of an annotation file writes an index to `VLC_MM_CACHE` (default
    `~/.cache/vlc_mm`), while other processes wait. Indexing a JSON file loads all of it, and needs
    several times the file's size in memory. After that, loader workers read single records from the
    index, so their memory stays constant. The index is rebuilt when its source files change, so do
    not edit them while a job runs. You can delete an index whenever no job is using it. If you set
    `format`, a separate index is built, even if the same format would have been detected
    automatically.

    **Held-out images.** Training leaves out the validation and test images of each task below, if
    it finds the task's annotations. It looks in `data_root`, and in the task's folder inside or
    beside `data_root`. The log gives the overlap with each task, and names the tasks that it did
    not find.

    | Task | Folder | Files |
    |---|---|---|
    | COCO retrieval | `coco` | `dataset_coco.json`, which may be in `annotations/` |
    | COCO retrieval | `coco` | `annotations/coco_karpathy_{val,test}.json` |
    | RefCOCO, RefCOCO+, RefCOCOg | `coco` | Any layout that `RefCOCOGrounding` reads |
    | Flickr30K | `flickr30k` | `dataset_flickr30k.json`, which may be in `annotations/` |
    | NLVR2 | `nlvr2` | `dev.json` and `test1.json` |
    | A-OKVQA | `coco` | `aokvqa_v1p0_val.json` |

    Images are matched by COCO id or by URL, and never by their pixels. Flickr URLs are matched by
    photo id, whatever their host and size. COCO's `annotations/captions_*.json` files give the URL
    for each COCO id, so a COCO test image is also recognized in a dataset that has only URLs, such
    as SBU. An image's id and URL come from its file name (if it follows COCO's or Flickr's naming),
    from a `url` field or from `image_info`. The log counts the image-caption pairs that have
    neither an id nor a URL.

    Args:
        ann_file: A file, a folder or a glob pattern in any caption format, relative to `data_root`.
        data_root: The folder that contains the dataset.
        data_prefix: The image folder, relative to `data_root`. If no image is found there, paths
            are taken as relative to `data_root` itself.
        split: The split or splits to take from a file that has several. See `FileDataset`.
        exclude_held_out: Whether training leaves out the held-out images described above.
        held_out_files: More annotation files, relative to `data_root`. Their images are left out of
            training, unless the file assigns them only to a training split. The images need COCO
            ids, Flickr ids or URLs.
        texts_per_image: Keep at most this many texts of each image, in the file's order.
        image_info: Visual Genome's `image_data.json` or Open Images' CSV file of URLs, relative to
            `data_root`. It gives the ids and URLs that identify held-out images.
        image_name: The template for the file names of downloaded images, in formats that list image
            URLs (`conceptual_captions` and `sbu`). It may use `{row}`, `{shard}` (the row divided
            by 10,000) and `{name}` (the URL's last part).
        max_bad_records: Training skips unusable records and the damaged parts of shards with a
            warning. It raises an error if the fraction of unusable records, or the fraction of
            damaged shards, is above this limit. With `test_mode`, any unusable record is an error.
        false_texts: Also give each sample a list of this many negative captions, for retrieval.
        **kwargs: The other arguments of `FileDataset`, such as `format`, `val_ratio`, `pipeline`
            and `test_mode`.

    Attributes:
        index: All the captions of `ann_file`, on disk.
        rows: For each sample, its row in `index`.
    """

    task = 'captions'

    def __init__(
        self,
        ann_file: str = '',
        data_root: str = '',
        data_prefix: str | dict | None = None,
        *,
        split: str | Sequence[str] | None = None,
        exclude_held_out: bool = True,
        held_out_files: str | Sequence[str] = (),
        texts_per_image: int | None = None,
        image_info: str | None = None,
        image_name: str | None = None,
        max_bad_records: float = 0.1,
        false_texts: int = 0,
        **kwargs: Any,
    ) -> None:
        self.exclude_held_out = exclude_held_out
        if isinstance(held_out_files, str):
            held_out_files = [held_out_files]
        self.held_out_files = held_out_files
        self.texts_per_image = texts_per_image
        self.image_info = image_info
        self.image_name = image_name
        self.max_bad_records = max_bad_records
        self.false_texts = false_texts
        super().__init__(ann_file, data_root, data_prefix, split=split, **kwargs)

    def _locate(self, file: str) -> str:
        path = os.path.join(self.data_root, os.path.expanduser(file))
        if not os.path.exists(path):
            raise InputError(f'{path} does not exist. Check image_info and held_out_files.')
        return path

    def make_source(self) -> AnnotationSource:
        """Return a request for the annotations, which must exist."""
        self.ann_file = self.ann_file or self.image_root
        self.require_root()
        if not self.ann_file or not expand_pattern(self.ann_file):
            raise self.missing(f'The annotation file {self.ann_file} does not exist')
        source = AnnotationSource(Path(self.ann_file), self.image_root, format=self.format)
        source.image_info = Path(self._locate(self.image_info)) if self.image_info else None
        source.image_name = self.image_name
        return source

    def open_index(self) -> CaptionIndex:
        """Return the index of `ann_file`, which is written first if it is missing or outdated."""
        return open_index(self.make_source(), self.texts_per_image)

    def _check_bad_records(self) -> None:
        """Raise if too many records or shards are unusable. A test allows no unusable record."""
        metadata = self.index.metadata
        if not (bad := metadata['problem_count']):
            return
        message, total = metadata['problems'][0], bad + len(self.index)
        if metadata['damaged_shards'] > self.max_bad_records * metadata['shards']:
            raise InputError(
                f'{message} {metadata["damaged_shards"]} of {metadata["shards"]} shards are '
                f'damaged, which is above max_bad_records={self.max_bad_records}.'
            )
        if self.test_mode or bad > self.max_bad_records * total or bad == total:
            if bad > 1:
                message += f' {bad} of {total} records are unusable: vlc-mm check-data lists them.'
            raise InputError(message)
        self.log_note(f'left out {bad} unusable record(s), such as {message}')

    def report_omissions(self) -> None:
        """Log what was left out, cut or mended in reading. Raise if no caption is left."""
        absent, truncated = self.index.metadata['absent'], self.index.metadata['truncated']
        if not len(self.index) and absent:
            raise self.missing(f'None of the {absent} images has been downloaded')
        if not len(self.index):
            raise InputError(f'{self.ann_file} holds no captions. Check that it is the right file.')
        if absent:
            self.log_note(f'left out {absent} record(s) whose image was never downloaded.')
        if truncated:
            self.log_note(f'cut {truncated} caption(s) to {MAX_TEXT_CHARACTERS} characters.')
        self.log_notes(self.index.metadata.get('notes', {}))

    def mask_split_rows(self, log: bool = True) -> np.ndarray:
        """Return a boolean mask over the index's rows, true for those in the requested splits.

        Args:
            log: Whether to log how the file is divided.
        """
        index, selector = self.index, self.split_selector

        def read_photos() -> np.ndarray:
            if selector.val_ratio:
                return index.read_portable_keys(self.data_folders)[:, None]
            return index.column('photo')[:, None]  # Enough for counting, and quicker.

        division = Division.read(self.ann_file, index.metadata['splits'], index.column('split'))
        selected = selector.select(division, read_photos)
        for message, level in division.notes if log else ():
            self.log_note(message, level)
        return selected

    def _drop_held_out(self, selected: np.ndarray) -> np.ndarray:
        """Return the mask `selected` without the val and test photos of downstream tasks."""
        root = self.data_root or os.path.dirname(self.ann_file)
        tasks, absent = find_held_out(root, [self._locate(file) for file in self.held_out_files])
        coco, url = self.index.column('coco'), self.index.column('url')
        unidentified = int((selected & (coco == 0) & (url == 0)).sum())
        if absent and unidentified < selected.sum():
            self.log_note(f'not found near {root}, so not left out: {"; ".join(absent)}.')
        if not tasks:
            return selected
        if unidentified:
            self.log_note(
                f'{unidentified} pairs have no id or URL to match with held-out photos. For Visual '
                "Genome's or Open Images' photos, set image_info."
            )
        photo_ids = self.index.column('photo')
        kept = selected.copy()
        overlaps = []
        for task, held_out in tasks.items():
            overlap = selected & held_out.contains(coco, url)
            kept &= ~overlap
            overlaps.append(f'{task}: {len(np.unique(photo_ids[overlap]))}')
        dropped = photo_ids[selected & ~kept]
        self.log_note(
            f'left out {len(dropped)} pairs on {len(np.unique(dropped))} held-out photos '
            f'({", ".join(overlaps)}); {kept.sum()} pairs remain.',
            logging.INFO,
        )
        if not kept.any():
            raise InputError(
                f'Every photo of {self.ann_file} is held out. Train on other data, or set '
                'exclude_held_out=False.'
            )
        return kept

    def _choose_sample_rows(self, selected: np.ndarray) -> Any:
        """Return the index row of each sample. A range, where it will do, takes no memory."""
        if selected.all():
            return range(len(selected))
        return np.flatnonzero(selected).astype(np.uint32)

    def select_rows(self) -> None:
        """Set `rows` from the split, the held-out photos and `indices`. `index` must be open."""
        selected = self.mask_split_rows()
        if self.exclude_held_out and not self.test_mode:
            selected = self._drop_held_out(selected)
        elif self.held_out_files and not self.test_mode:
            self.log_note('held_out_files has no effect without exclude_held_out=True.')
        self.rows = self._choose_sample_rows(selected)
        self._fully_initialized = True
        if self._indices is not None:
            self.get_subset_(self._indices)

    def full_init(self) -> None:
        """Open the index, select the samples, and check that they are fit to use."""
        if self._fully_initialized:
            return
        self.index = self.open_index()
        self._check_bad_records()
        self.report_omissions()
        self.select_rows()
        self.require_images()

    def require_images(self) -> None:
        """Raise an `InputError` if none of about 100 evenly spaced samples has its image.

        Paths that are plainly relative to `data_root`, and not to `data_prefix`, are accepted.
        """
        pairs = [self.index[int(row)] for row in self.rows[:: len(self) // 100 + 1]]

        def holds_images(root: str) -> bool:
            return any(p.stored or os.path.isfile(image_path(root, p.image)) for p in pairs)

        if holds_images(self.image_root):
            return
        if not self.data_root or not holds_images(self.data_root):
            path = image_path(self.image_root, pairs[0].image)
            raise self.missing(f'The image {path} does not exist')
        message = f'the image paths are relative to {self.data_root}, not to {self.image_root}.'
        self.log_note(message, logging.INFO)
        self.data_prefix['img_path'] = self.data_root

    @force_full_init
    def __len__(self) -> int:
        return len(self.rows)

    @force_full_init
    def get_data_info(self, idx: int) -> dict:
        """Return a sample's `img_path`, `text` and `sample_idx`, and `img_stored` if in a shard."""
        pair = self.index[int(self.rows[idx])]
        path = image_path(self.image_root, pair.image)
        record: dict[str, Any] = dict(img_path=path, text=pair.text, sample_idx=idx % len(self))
        if isinstance(pair.stored, ByteRange):
            record['img_stored'] = self.index.fetch_image(pair.stored)
        return record

    def load_data_list(self) -> list[dict]:
        """Return every sample's `get_data_info`. Training never needs the whole list."""
        return [self.get_data_info(index) for index in range(len(self))]

    def prepare_data(self, idx: int) -> dict | None:
        """Draw the false captions of sample `idx`, and run the pipeline on it."""
        record = self.get_data_info(idx)
        image = self.index[int(self.rows[idx])].image
        generator = np.random.default_rng([1, idx]) if self.test_mode else np.random
        count = max(1, self.false_texts)
        draws = (generator.random() for _ in range(_MAX_DRAWS_PER_FALSE_TEXT * count))
        texts = (self.index[int(self.rows[int(draw * len(self))])].text for draw in draws)
        false_texts = list(islice((t for t in texts if not self.index.has_pair(image, t)), count))
        if false_texts:
            record['false_text'] = false_texts[0]
        if self.false_texts:
            record['false_texts'] = false_texts
        return self.pipeline(record)

    @force_full_init
    def get_subset_(self, indices: int | Sequence[int]) -> None:
        """Keep the listed samples; or, for a number N, the first N (the last, if negative)."""
        if isinstance(indices, int):
            self.rows = self.rows[:indices] if indices >= 0 else self.rows[indices:]
        else:
            self.rows = np.array([self.rows[index] for index in indices], dtype=np.uint32)

    @force_full_init
    def get_subset(self, indices: int | Sequence[int]) -> 'ImageCaptionDataset':
        """Return a copy that shares the index, reduced as by `get_subset_`."""
        subset = copy.copy(self)
        subset.get_subset_(indices)
        return subset
