"""Image-caption pairs for pretraining."""

import copy
import logging
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import force_full_init
from mmengine.logging import print_log
from mmpretrain.registry import DATASETS

from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.held_out import find_held_out
from vlc_mm.datasets.images import ByteRange, image_path
from vlc_mm.datasets.index import CaptionIndex, open_index
from vlc_mm.datasets.readers.captions import matching_files
from vlc_mm.datasets.readers.records import MAX_TEXT_CHARACTERS, TRAINING_SPLITS
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.errors import InputError

_DRAWS = 100


@DATASETS.register_module()
class ImageCaptionDataset(FileDataset):
    """One sample a caption. `ann_file` is a file, a folder or a pattern, in any known layout.

    Each sample also has a `false_text` for ITM: a caption of another image that is not also one
    of this image's. With `test_mode` it is always the same one.

    Args:
        split: The split or splits to take where the records name theirs, or 'all'. The default is
            'train' and 'restval' or, with `test_mode`, 'val'.
        exclude_held_out: In training, leave out the val and test photos of the downstream tasks
            whose annotations lie in or beside `data_root`.
        held_out_files: More annotation files whose photos are left out.
        texts_per_image: Keep only each image's first texts.
        image_info: Visual Genome's `image_data.json` or Open Images' table, for ids and URLs.
        image_name: How a list of URLs was saved: a template of `row`, `shard` and `name`.
        max_bad_records: The share of records, and of shards, that training may find unusable.
        false_texts: Also give each sample a list of this many false captions, for retrieval.
    """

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
        self.splits = [split] if isinstance(split, str) else split
        self.exclude_held_out = exclude_held_out
        self.held_out_files = (
            [held_out_files] if isinstance(held_out_files, str) else held_out_files
        )
        self.texts_per_image = texts_per_image
        self.image_info, self.image_name = image_info, image_name
        self.max_bad_records = max_bad_records
        self.false_texts = false_texts
        self.notes: list[str] = []
        super().__init__(ann_file, data_root, data_prefix, **kwargs)

    def _note(self, message: str, level: int = logging.WARNING) -> None:
        self.notes.append(message)
        print_log(f'{self.ann_file}: {message}', logger='current', level=level)

    def _beside_data(self, file: str) -> str:
        path = os.path.join(self.data_root, os.path.expanduser(file))
        if not os.path.exists(path):
            raise InputError(f'{path} does not exist. Check image_info and held_out_files.')
        return path

    def open_index(self) -> CaptionIndex:
        self.ann_file = self.ann_file or self.image_root
        self.require_root()
        if not self.ann_file or not matching_files(self.ann_file):
            raise self.missing(f'The annotation file {self.ann_file} does not exist')
        info = Path(self._beside_data(self.image_info)) if self.image_info else None
        source = AnnotationSource(Path(self.ann_file), self.image_root, info, self.image_name)
        return open_index(source, self.texts_per_image)

    def _judge_records(self) -> None:
        facts, usable = self.index.facts, len(self.index)
        if facts['damaged_shards'] > self.max_bad_records * facts['shards']:
            raise InputError(
                f'{facts["problems"][0]} {facts["damaged_shards"]} of {facts["shards"]} shards are '
                f'damaged, which is above max_bad_records={self.max_bad_records}.'
            )
        if bad := facts['problem_count']:
            if self.test_mode or bad > self.max_bad_records * (bad + usable) or not usable:
                more = (
                    f' {bad} of {bad + usable} records are unusable: vlc-mm check-data lists them.'
                )
                raise InputError(facts['problems'][0] + more * (bad > 1))
            self._note(f'left out {bad} unusable record(s), such as {facts["problems"][0]}')
        self.note_losses()

    def note_losses(self) -> None:
        facts, usable = self.index.facts, len(self.index)
        if not usable and facts['absent']:
            raise self.missing(f'None of the {facts["absent"]} images has been downloaded')
        if not usable:
            raise InputError(f'{self.ann_file} holds no captions. Check that it is the right file.')
        if facts['absent']:
            self._note(f'left out {facts["absent"]} record(s) whose image was never downloaded.')
        if facts['truncated']:
            self._note(f'cut {facts["truncated"]} caption(s) to {MAX_TEXT_CHARACTERS} characters.')

    def rows_of_split(self) -> np.ndarray:
        named = self.index.facts['splits']
        wanted = self.splits or (['val'] if self.test_mode else ['', *TRAINING_SPLITS])
        if 'all' in wanted or (self.test_mode and not self.splits and len(named) == 1):
            wanted = named
        rows = self.index.rows_in(lambda split: split in wanted)
        if not rows.any() or (self.splits and not set(wanted) <= set(named)):
            raise InputError(
                f'{self.ann_file} has no split {" or ".join(filter(None, wanted))}. Set split to '
                f'one of {[*filter(None, named), "all"]}.'
            )
        if not self.splits and (others := [name for name in named if name not in wanted]):
            self._note(f'left out {(~rows).sum()} pairs of the splits {others}.', logging.INFO)
        return rows

    def _without_held_out(self, rows: np.ndarray) -> np.ndarray:
        root = self.data_root or os.path.dirname(self.ann_file)
        tasks, absent = find_held_out(root, [*map(self._beside_data, self.held_out_files)])
        coco, url = self.index.column('coco'), self.index.column('url')
        unknown = int((rows & (coco == 0) & (url == 0)).sum())
        if absent and unknown < rows.sum():
            self._note(f'not found near {root}, so not left out: {"; ".join(absent)}.')
        if not tasks:
            return rows
        if unknown:
            self._note(
                f'{unknown} pairs have no id or URL to match with held-out photos. For Visual '
                "Genome's or Open Images' photos, set image_info."
            )
        photo, kept, overlaps = self.index.column('photo'), rows.copy(), []
        for task, photos in tasks.items():
            overlap = rows & photos.among(coco, url)
            kept &= ~overlap
            overlaps.append(f'{task}: {len(np.unique(photo[overlap]))}')
        dropped = photo[rows & ~kept]
        self._note(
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

    def select_rows(self) -> None:
        rows = self.rows_of_split()
        if self.exclude_held_out and not self.test_mode:
            rows = self._without_held_out(rows)
        self.rows = range(len(rows)) if rows.all() else np.flatnonzero(rows).astype(np.uint32)
        if self._indices is not None:
            self.rows = self._subset(self._indices)
        self._fully_initialized = True

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        self.index = self.open_index()
        self._judge_records()
        self.select_rows()
        self.require_images()

    def require_images(self) -> None:
        spread = [self.get_data_info(i) for i in range(0, len(self), len(self) // 100 + 1)]
        if not any('img_stored' in r or os.path.isfile(r['img_path']) for r in spread):
            raise self.missing(f'The image {spread[0]["img_path"]} does not exist')

    @force_full_init
    def __len__(self) -> int:
        return len(self.rows)

    @force_full_init
    def get_data_info(self, idx: int) -> dict:
        pair = self.index[int(self.rows[idx])]
        path = image_path(self.image_root, pair.image)
        record: dict[str, Any] = dict(img_path=path, text=pair.text, sample_idx=idx % len(self))
        if isinstance(pair.stored, ByteRange):
            record['img_stored'] = self.index.fetch(pair.stored)
        return record

    def load_data_list(self) -> list[dict]:
        return [self.get_data_info(index) for index in range(len(self))]

    def prepare_data(self, idx: int) -> dict | None:
        record, image = self.get_data_info(idx), self.index[int(self.rows[idx])].image
        generator = np.random.default_rng([1, idx]) if self.test_mode else np.random
        wanted = max(1, self.false_texts)
        rows = (self.rows[int(generator.random() * len(self))] for _ in range(_DRAWS * wanted))
        texts = (self.index[int(row)].text for row in rows)
        false = [*islice((text for text in texts if not self.index.has_pair(image, text)), wanted)]
        if false:
            record['false_text'] = false[0]
        if self.false_texts:
            record['false_texts'] = false
        return self.pipeline(record)

    def _subset(self, indices: int | Sequence[int]) -> Any:
        if isinstance(indices, int):
            return self.rows[:indices] if indices >= 0 else self.rows[indices:]
        return np.array([self.rows[index] for index in indices], dtype=np.uint32)

    @force_full_init
    def get_subset_(self, indices: int | Sequence[int]) -> None:
        self.rows = self._subset(indices)

    @force_full_init
    def get_subset(self, indices: int | Sequence[int]) -> 'ImageCaptionDataset':
        subset = copy.copy(self)
        subset.get_subset_(indices)
        return subset
