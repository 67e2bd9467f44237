"""Finds the photos that two data sets share, by their paths, COCO ids and URLs."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset

from vlc_mm.datasets.captions import ImageCaptionDataset
from vlc_mm.datasets.held_out import ImageKeySet, is_in_sorted
from vlc_mm.datasets.identity import compute_photo_keys, digest
from vlc_mm.datasets.images import image_path
from vlc_mm.datasets.records import get_image_paths


@dataclass
class PhotoSet:
    """The distinct photos of a data set, as uint64 arrays with an entry for each.

    Attributes:
        root: The absolute folder that their names are relative to, or '' if all are absolute.
        names: The `digest` of each name, sorted.
        coco: The first of each photo's `compute_photo_keys`.
        url: The second.
        get_path: Returns the absolute path of the photo at a position in those arrays.
    """

    root: str
    names: np.ndarray
    coco: np.ndarray
    url: np.ndarray
    get_path: Callable[[int], str]

    @classmethod
    def from_paths(cls, paths: Iterable[str]) -> 'PhotoSet':
        """Gather image files."""
        files = {digest(path): path for path in map(os.path.abspath, set(paths))}
        names = sorted(files)
        keys = np.array([compute_photo_keys(files[name]) for name in names], dtype=np.uint64)
        coco, url = keys.reshape(-1, 2).T
        return cls('', np.array(names, np.uint64), coco, url, lambda place: files[names[place]])

    @classmethod
    def from_captions(cls, dataset: ImageCaptionDataset) -> 'PhotoSet':
        """Gather a caption set's photos from the columns of its index, reading no record."""
        index, root, rows = dataset.index, os.path.abspath(dataset.image_root), dataset.rows
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop)
        names, firsts = np.unique(index.column('photo')[rows], return_index=True)
        rows = rows[firsts]
        coco, url = index.column('coco')[rows], index.column('url')[rows]
        return cls(root, names, coco, url, lambda at: image_path(root, index[int(rows[at])].image))

    @classmethod
    def from_dataset(cls, dataset: Any) -> 'PhotoSet':
        """Gather any data set's photos. The set is empty if its records have no `img_path`."""
        if isinstance(dataset, ImageCaptionDataset):
            dataset.full_init()
            return cls.from_captions(dataset)
        return cls.from_paths(_iter_paths(dataset) if isinstance(dataset, BaseDataset) else ())

    def __len__(self) -> int:
        return len(self.names)

    def _hash_possible_names(self, path: str) -> tuple[int, int]:
        """Hash both ways in which this set may name an absolute path."""
        if path.startswith(f'{self.root}/'):  # The usual case, in which `relpath` is slow.
            return digest(path), digest(path[len(self.root) + 1 :])
        return digest(path), digest(os.path.relpath(path, self.root))

    def contains(self, other: 'PhotoSet') -> np.ndarray:
        """Return a boolean mask of shape (len(other),): the photos that are in this set too."""
        if other.root == self.root:
            names = other.names[:, None]
        else:
            paths = map(other.get_path, range(len(other)))
            names = np.array([*map(self._hash_possible_names, paths)], np.uint64).reshape(-1, 2)
        # The other set is the smaller as a rule, so it is the one to sort.
        is_shared = ImageKeySet([(other.coco, other.url)]).contains(self.coco, self.url)
        shared_ids = ImageKeySet([(self.coco[is_shared], self.url[is_shared])])
        has_name = is_in_sorted(names, self.names).any(axis=1)
        return has_name | shared_ids.contains(other.coco, other.url)


def _iter_paths(dataset: BaseDataset) -> Iterator[str]:
    for index in range(len(dataset)):
        record = dataset.get_data_info(index)
        if not isinstance(record.get('img_path') or None, str | list):
            return
        yield from get_image_paths(record)


def describe_shared_photos(
    training: Sequence[PhotoSet], scored: Sequence[PhotoSet], stage: str
) -> str | None:
    """Return a warning about the `scored` photos that are also trained on, if there are any.

    Args:
        training: The photos of each training set.
        scored: The photos of each validation set, or of each test set.
        stage: 'val' or 'test'.
    """
    count, example = 0, ''
    for photos in scored:
        is_shared = np.any([trained.contains(photos) for trained in training], axis=0)
        if is_shared.any():
            count += int(is_shared.sum())
            example = example or photos.get_path(int(is_shared.argmax()))
    if not count:
        return None
    return (
        f'{count:,} of the {sum(map(len, scored)):,} {stage} photos are also in the training set, '
        f'such as {example}, so the scores will be too high. Keep all the rows of a photo in one '
        'split, as val_ratio does.'
    )
