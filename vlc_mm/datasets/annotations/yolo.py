"""Recognises YOLO's label files, which lie beside images as captions do."""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from vlc_mm.datasets.annotations.text_files import read_numbered_lines
from vlc_mm.errors import InputError
from vlc_mm.files import walk_visible_files

# A class, and then a box or the points of a polygon.
_LABEL = re.compile(r'\s*\d+(\.0*)?(\s+-?\d*\.?\d+(e-?\d+)?){4,}\s*')
_MAX_INSPECTED_FILES = 50


def _holds_labels(path: Path) -> bool:
    with suppress(InputError, StopIteration):
        return bool(_LABEL.fullmatch(next(read_numbered_lines(path))[1]))
    return False


def refuse_yolo_labels(root: Path) -> None:
    """Raise an `InputError` if the first text files under a folder include YOLO's labels."""
    files = (Path(folder, name) for folder, names in walk_visible_files(root) for name in names)
    text_files = islice((path for path in files if path.suffix == '.txt'), _MAX_INSPECTED_FILES)
    if path := next(filter(_holds_labels, text_files), None):
        raise InputError(
            f"{path} holds YOLO labels, which have neither a caption nor their classes' names. "
            'Export them as COCO, and give that file.'
        )
