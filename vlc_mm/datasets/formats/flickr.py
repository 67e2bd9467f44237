"""Flickr30K's and Flickr8k's token files, and the widely copied `results.csv`."""

import re
from collections.abc import Iterator
from itertools import islice

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.text_files import TABLE_SUFFIXES
from vlc_mm.datasets.identity import make_flickr_url

_HEADER = re.compile(r'\s*image_name\| comment_number\| comment\s*', re.IGNORECASE)
_TOKEN = re.compile(r'\S+#\d+\t|[^\s,;|]+\.\w+#\d+ ')
# One row of results.csv lacks its second bar, and an editor may have turned a tab into spaces.
_ROW = re.compile(r'\s*(\S+?)(?:#\d+\s|\| \d+\|?)(.*)')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_SNIFFED_LINES = 20


def _unquote(caption: str) -> str:
    """Remove the quotes that a spreadsheet puts round a caption with a comma or a quotation."""
    quoted = _QUOTED.fullmatch(caption.strip())
    return quoted[1].replace('""', '"') if quoted else caption


@FORMATS.register_module('flickr')
class FlickrTokens(AnnotationFormat):
    """The caption files of Flickr30K and Flickr8k: a `.token` or `.txt` file, or `results.csv`.

    Each line has an image's name, a caption number and a caption. A token file separates them with
    `#` and a tab, and `results.csv` separates them with vertical bars:

    ```text
    image_name| comment_number| comment
    1000092795.jpg| 0| Two men stand in a yard .
    ```

    ```python
    dict(
        type='ImageCaptionDataset',
        data_root='data/flickr30k',
        ann_file='results.csv',
        data_prefix='images',
    )
    ```

    These files have no splits, so they include Flickr30K's validation and test images. Put
    Karpathy's `dataset_flickr30k.json` in `data_root`, and training will leave those images out.
    """

    priority = 60
    layout = 'Flickr tokens'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a text file that starts with the header of `results.csv`, or with token lines."""
        if file.suffix not in TABLE_SUFFIXES:
            return False
        if _HEADER.fullmatch(file.first_line) or _TOKEN.match(file.first_line):
            return True
        lines = [line for _, line in islice(file.lines(), _SNIFFED_LINES)]
        return sum(bool(_TOKEN.match(line)) for line in lines) > len(lines) / 2

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each line, with the Flickr id that the image's name starts with."""
        for where, line in file.lines():
            if (row := _ROW.fullmatch(line)) and '\t' not in row[2].strip():
                photo_id = re.match(r'\d+(?=[._])', row[1])
                url = make_flickr_url(photo_id[0]) if photo_id else ''
                yield Record(row[1], _unquote(row[2]), where, url=url)
            elif not _HEADER.fullmatch(line):
                problem = f'{where} is not NAME#NUMBER, a tab and a caption. Fix or remove it.'
                file.source.report(problem)
