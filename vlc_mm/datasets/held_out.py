"""Finds the val and test photos of downstream tasks, which pretraining leaves out (appendix A).

`ImageCaptionDataset` calls `find_held_out`. Photos are compared by the keys of `identity.py`.
"""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.fields import TRAINING_SPLITS, expecting
from vlc_mm.datasets.annotations.reading import detect_task, stream_records
from vlc_mm.datasets.annotations.text_files import read_json_lines
from vlc_mm.datasets.index import CaptionIndex, open_index
from vlc_mm.datasets.splits import standardise_split
from vlc_mm.errors import InputError

_REFCOCO_FILES = ['refcoco*/refs(unc).p', 'refcocog/refs(umd).p'] + [
    pattern.format(split)
    for split in ('val', 'test*')
    for pattern in ('mdetr_annotations/finetune_refcoco*_{}.json', 'finetune_refcoco*_{}.json',
                    'unc*/unc*_{}.pth', 'gref_umd/gref_umd_{}.pth')
]  # fmt: skip
_KARPATHY_FILES = ['annotations/coco_karpathy_val.json', 'annotations/coco_karpathy_test.json']
_COCO_FILES = ['dataset_coco.json', 'annotations/dataset_coco.json', *_KARPATHY_FILES]
# Each task's usual folder, and the patterns of its annotation files there.
_DOWNSTREAM_TASKS = {
    'COCO retrieval': ('coco', _COCO_FILES),
    'RefCOCO': ('coco', _REFCOCO_FILES),
    'Flickr30K': ('flickr30k', ['dataset_flickr30k.json', 'annotations/dataset_flickr30k.json']),
    'NLVR2': ('', ['nlvr2/dev.json', 'nlvr2/test1.json']),
    'A-OKVQA': ('coco', ['aokvqa_v1p0_val.json']),
}
# These give the Flickr URL of each COCO id.
_LINK_FILES = ['annotations/captions_train201?.json', 'annotations/captions_val201?.json']
# The COCO keys and the URL keys of the same photos, as two uint64 arrays of one length.
KeyColumns = tuple[np.ndarray, np.ndarray]


def _find_files(root: str, folder: str, patterns: Sequence[str]) -> list[str]:
    """Return what matches `patterns` in `root`, or in the `folder` inside or beside it."""
    bases = (os.path.abspath(os.path.join(root, part)) for part in ('', folder, f'../{folder}'))
    matches = (glob.glob(f'{glob.escape(base)}/{p}') for base in bases for p in patterns)
    return sorted({file for files in matches for file in files})


def _read_photos(source: AnnotationSource) -> Iterator[Record]:
    """Yield the photos of any annotation file. Only their names, URLs and splits matter."""
    path = source.watch(source.path)
    if path.suffix == '.p':  # The `refs` format would also parse the large instances.json.
        with expecting(str(path), 'a list of refs, each with "image_id" and "split"'):
            for ref in load_pickle(path):
                yield Record(f'{ref["image_id"]:012d}.jpg', '-', split=ref['split'])
    elif (task := detect_task(source)) == 'nlvr2':
        for where, row in read_json_lines(path):
            with expecting(where, 'a "left_url" and a "right_url", as in NLVR2'):
                yield from (Record('-', '-', url=row[key]) for key in ('left_url', 'right_url'))
    else:
        yield from stream_records(source, task)


def _index_photos(file: str) -> CaptionIndex:
    source = AnnotationSource(Path(file), os.path.dirname(file))
    return open_index(source, reader=_read_photos, cache_tag='read_photos')


def is_in_sorted(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Compute `np.isin` for sorted `keys`, without sorting the `values`."""
    if not len(keys):
        return np.zeros(values.shape, dtype=bool)
    return keys.take(np.searchsorted(keys, values), mode='clip') == values


class ImageKeySet:
    """A set of photos, held as the sorted keys of their COCO ids (`coco`) and their URLs (`url`).

    Args:
        parts: The keys of the photos to gather. A key of 0 means unknown, and matches nothing.
    """

    def __init__(self, parts: Sequence[KeyColumns]) -> None:
        coco, url = (np.unique(np.concatenate(keys)) for keys in zip(*parts, strict=True))
        self.coco, self.url = coco[coco != 0], url[url != 0]

    def contains(self, coco: np.ndarray, url: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the photos that are in the set, by either of their keys."""
        return is_in_sorted(coco, self.coco) | is_in_sorted(url, self.url)


def _collect_held_out(files: Sequence[str], links: Sequence[KeyColumns]) -> ImageKeySet:
    """Return the photos outside the files' training splits, with the keys that `links` add."""
    parts = []
    for index in map(_index_photos, files):
        held_out = index.mask_splits(lambda split: standardise_split(split) not in TRAINING_SPLITS)
        parts.append((index.column('coco')[held_out], index.column('url')[held_out]))
    named_photos = ImageKeySet(parts)
    for coco, url in links:
        linked = named_photos.contains(coco, url)
        parts.append((coco[linked], url[linked]))
    return ImageKeySet(parts)


def find_held_out(root: str, user_files: Sequence[str]) -> tuple[dict[str, ImageKeySet], list[str]]:
    """Find the photos to leave out of pretraining.

    Args:
        root: The data root, in and beside which the downstream tasks' annotations are looked for.
        user_files: More annotation files, each of which counts as a task.

    Returns:
        The held-out photos of each task that was found, and the names of what was not found.

    Raises:
        InputError: If one of `user_files` identifies no photo.
    """
    files = {task: _find_files(root, *location) for task, location in _DOWNSTREAM_TASKS.items()}
    absent = [task for task, paths in files.items() if not paths]
    files.update({file: [os.path.abspath(file)] for file in user_files})
    if not any(files.values()):
        return {}, absent
    link_indexes = map(_index_photos, _find_files(root, 'coco', _LINK_FILES))
    links = [(index.column('coco'), index.column('url')) for index in link_indexes]
    if not links:
        absent.append("COCO's captions, which link its ids to URLs")
    photos = {task: _collect_held_out(paths, links) for task, paths in files.items() if paths}
    for file in user_files:
        if not photos[file].coco.size and not photos[file].url.size:
            raise InputError(
                f'{file} names no photo by a COCO id, a Flickr id or a URL, so nothing can be '
                'matched against it. Add a "url" to its records, or drop it from held_out_files.'
            )
    return photos, absent
