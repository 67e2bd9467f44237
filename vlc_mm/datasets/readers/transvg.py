"""TransVG's `.pth` lists."""

from collections.abc import Iterator
from pathlib import Path

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.readers.records import (
    Expression,
    checked_box,
    checked_image,
    checked_text,
    expecting,
)
from vlc_mm.errors import InputError

_LAYOUT = 'a list of (image, mask file, box, phrase, attributes) or of (image, box, phrase)'


def read_transvg(path: Path) -> Iterator[Expression]:
    """RefCOCO's files hold xywh boxes; Flickr30K's (three fields) and ReferIt's hold corners."""
    rows = load_pickle(path)
    if not isinstance(rows, list):
        raise InputError(f'{path} holds a {type(rows).__name__}. Expected {_LAYOUT}.')
    for index, row in enumerate(rows):
        where = f'{path}, record {index}'
        with expecting(where, _LAYOUT):
            image, box, text = row if len(row) == 3 else (row[0], row[2], row[3])
            box = checked_box(box, where, corners=len(row) == 3 or 'referit' in path.name)
        yield Expression(where, checked_image(image, where), checked_text(text, where), box)
