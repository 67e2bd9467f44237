"""Flickr30K's and Flickr8k's token files, and the widely copied `results.csv`. None quotes text."""

import re
from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.identity import flickr_url
from vlc_mm.datasets.readers.records import Caption
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.datasets.readers.text_files import numbered_lines

_HEADER = 'image_name| comment_number| comment'
# One row of results.csv lacks its second bar.
_ROW = re.compile(r'(\S+?)(?:#\d+\t|\| \d+\|?)(.*)')


def is_flickr(first_line: str) -> bool:
    return first_line == _HEADER or bool(re.match(r'\S+#\d+\t', first_line))


def read_flickr(source: AnnotationSource, path: Path) -> Iterator[Caption]:
    source.layout = 'Flickr tokens'
    for where, line in numbered_lines(path):
        if row := _ROW.fullmatch(line):
            photo = re.match(r'\d+(?=[._])', row[1])
            yield from source.pairs(
                where, row[1], row[2], url=flickr_url(photo[0]) if photo else ''
            )
        elif line != _HEADER:
            source.report(f'{where} is not NAME#NUMBER, a tab and a caption. Mend or remove it.')
