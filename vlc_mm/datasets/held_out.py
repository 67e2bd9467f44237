"""Keeps the val and test photos of downstream tasks out of pretraining (appendix A)."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.index import CaptionIndex, open_index
from vlc_mm.datasets.readers import read_expressions, recognise_task
from vlc_mm.datasets.readers.captions import read_captions
from vlc_mm.datasets.readers.questions import read_questions
from vlc_mm.datasets.readers.records import TRAINING_SPLITS, Caption, expecting
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.datasets.readers.text_files import read_json_lines
from vlc_mm.errors import InputError

_REFCOCO = (
    *('refcoco*/refs(unc).p', 'refcocog/refs(umd).p'),
    *(
        f'{stem}_{split}.{suffix}'
        for split in ('val', 'test*')
        for stem, suffix in (
            ('mdetr_annotations/finetune_refcoco*', 'json'),
            ('finetune_refcoco*', 'json'),
            ('unc*/unc*', 'pth'),
            ('gref_umd/gref_umd', 'pth'),
        )
    ),
)
# Each task's usual folder, and its files there.
DOWNSTREAM = {
    'COCO retrieval': (
        'coco',
        (
            *('dataset_coco.json', 'annotations/dataset_coco.json'),
            *('annotations/coco_karpathy_val.json', 'annotations/coco_karpathy_test.json'),
        ),
    ),
    'RefCOCO': ('coco', _REFCOCO),
    'Flickr30K': ('flickr30k', ('dataset_flickr30k.json', 'annotations/dataset_flickr30k.json')),
    'NLVR2': ('', ('nlvr2/dev.json', 'nlvr2/test1.json')),
    'A-OKVQA': ('coco', ('aokvqa_v1p0_val.json',)),
}
# These give the Flickr URL of each COCO id.
_LINKS = ('coco', ('annotations/captions_train201?.json', 'annotations/captions_val201?.json'))


def _find(root: str, folder: str, patterns: Sequence[str]) -> list[str]:
    bases = (os.path.abspath(os.path.join(root, part)) for part in ('', folder, f'../{folder}'))
    found = (glob.glob(f'{glob.escape(base)}/{p}') for base in bases for p in patterns)
    return sorted({file for files in found for file in files})


def read_photos(source: AnnotationSource) -> Iterator[Caption]:
    """The photos of any annotation file, with a placeholder where it has no caption."""
    path = source.watch(source.path)
    if path.suffix == '.p':
        with expecting(str(path), 'a list of refs, each with "image_id" and "split"'):
            for ref in load_pickle(path):
                yield Caption(f'{ref["image_id"]:012d}.jpg', '-', split=ref['split'])
    elif (task := recognise_task(path)) == 'nlvr2':
        for where, row in read_json_lines(path):
            with expecting(where, 'a "left_url" and a "right_url", as in NLVR2'):
                yield from (Caption('-', '-', row[key]) for key in ('left_url', 'right_url'))
    elif task == 'questions':
        yield from (Caption(record['img_path'], '-') for record in read_questions(path, ''))
    elif task == 'grounding':
        yield from (Caption(expression.image, '-') for expression in read_expressions(path))
    else:
        yield from read_captions(source)


def _index(file: str) -> CaptionIndex:
    return open_index(AnnotationSource(Path(file), os.path.dirname(file)), reader=read_photos)


def _among(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`np.isin` for a few sorted `keys`, without sorting the many `values`."""
    if not len(keys):
        return np.zeros(len(values), dtype=bool)
    return keys.take(np.searchsorted(keys, values), mode='clip') == values


@dataclass
class ImageKeySet:
    """Sorted keys, as `photo_keys` makes them."""

    coco: np.ndarray
    url: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> 'ImageKeySet':
        coco, url = (np.unique(np.concatenate(keys)) for keys in zip(*parts, strict=True))
        return cls(coco[coco != 0], url[url != 0])

    def among(self, coco: np.ndarray, url: np.ndarray) -> np.ndarray:
        return _among(coco, self.coco) | _among(url, self.url)


def _photos_in(files: Sequence[str], links: Sequence[tuple[np.ndarray, np.ndarray]]) -> ImageKeySet:
    parts = []
    for index in map(_index, files):
        held = index.rows_in(lambda split: split not in TRAINING_SPLITS)
        parts.append((index.column('coco')[held], index.column('url')[held]))
    direct = ImageKeySet.of(parts)
    for coco, url in links:
        same = direct.among(coco, url)
        parts.append((coco[same], url[same]))
    return ImageKeySet.of(parts)


def find_held_out(root: str, own_files: Sequence[str]) -> tuple[dict[str, ImageKeySet], list[str]]:
    """The held-out photos of each task found near `root`, and what was not found."""
    files = {task: _find(root, *place) for task, place in DOWNSTREAM.items()}
    absent = [task for task, found in files.items() if not found]
    files.update({file: [os.path.abspath(file)] for file in own_files})
    if not any(files.values()):
        return {}, absent
    links = [(i.column('coco'), i.column('url')) for i in map(_index, _find(root, *_LINKS))]
    photos = {task: _photos_in(found, links) for task, found in files.items() if found}
    for file in own_files:
        if not len(photos[file].coco) + len(photos[file].url):
            raise InputError(
                f'{file} names no photo by a COCO id, a Flickr id or a URL, so nothing can be '
                'matched against it. Add a "url" to its records, or drop it from held_out_files.'
            )
    return photos, absent + ["COCO's captions, which link its ids to URLs"] * (not links)
