"""MDETR-style JSON: COCO's frame, with one image entry, and its `caption`, for each text."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.readers.coco import read_coco, stated_size
from vlc_mm.datasets.readers.records import (
    Expression,
    checked_box,
    checked_image,
    checked_segmentation,
    checked_span,
    checked_text,
    expecting,
)

_LAYOUT = 'MDETR\'s layout: a "caption" in each image, a "bbox" in each annotation'


def read_mdetr(path: Path) -> Iterator[Expression]:
    """A caption with one box refers to it as a whole; with several, `tokens_positive` says how."""
    groups = defaultdict(list)
    for entry in read_coco(path):
        groups[entry[2]['id']].append(entry)
    for group in groups.values():
        where, first, image = group[0]
        with expecting(where, _LAYOUT):
            text = checked_text(image['caption'], where)
            single = len(group) == 1
            phrases = [
                (checked_span(span, text, place), checked_box(annotation['bbox'], place))
                for place, annotation, _ in ([] if single else group)
                for span in annotation['tokens_positive']
            ]
            expression = Expression(
                where,
                checked_image(image['file_name'], where),
                text,
                checked_box(first['bbox'], where) if single else None,
                phrases,
                stated_size(image),
                checked_segmentation(first.get('segmentation'), where) if single else None,
            )
        yield expression
