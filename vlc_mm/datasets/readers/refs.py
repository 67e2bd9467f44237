"""RefCOCO's official layout: a Python 2 pickle, `refs(*).p`, beside `instances.json`."""

from pathlib import Path

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.readers.coco import read_coco, stated_size
from vlc_mm.datasets.readers.records import (
    Expression,
    checked_box,
    checked_image,
    checked_segmentation,
    checked_text,
    expecting,
)
from vlc_mm.errors import InputError

_LAYOUT = 'a list of refs, each with "ann_id", "split" and "sentences"'


def read_refs(path: Path) -> dict[str, list[Expression]]:
    """The expressions of each split."""
    instances = path.with_name('instances.json')
    objects = {entry.get('id'): (entry, image) for _, entry, image in read_coco(instances)}
    refs = load_pickle(path)
    if not isinstance(refs, list):
        raise InputError(f'{path} holds a {type(refs).__name__}. Expected {_LAYOUT}.')
    splits: dict[str, list[Expression]] = {}
    for index, ref in enumerate(refs):
        where = f'{path}, ref {index}'
        with expecting(where, _LAYOUT):
            if ref['ann_id'] not in objects:
                raise InputError(
                    f'{where}: its ann_id {ref["ann_id"]} is not in {instances}. '
                    'Use the instances.json that came with this file.'
                )
            annotation, image = objects[ref['ann_id']]
            segmentation = checked_segmentation(annotation.get('segmentation'), where)
            splits.setdefault(ref['split'], []).extend(
                Expression(
                    where,
                    checked_image(image['file_name'], where),
                    checked_text(sentence.get('sent') or sentence.get('raw'), where),
                    checked_box(annotation['bbox'], where),
                    size=stated_size(image),
                    segmentation=segmentation,
                )
                for sentence in ref['sentences']
            )
    return splits
