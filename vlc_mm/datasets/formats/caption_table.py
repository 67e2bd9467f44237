"""A user's own captions in a CSV or TSV file."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import is_caption_header, parse_caption_row
from vlc_mm.datasets.annotations.text_files import TABLE_SUFFIXES, read_table


@FORMATS.register_module('caption_table')
class CaptionTable(AnnotationFormat):
    """A table with an image and a caption column. It takes any text that no other format does."""

    suffixes = TABLE_SUFFIXES
    priority = 90
    layout = 'table'

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each row below the header."""
        rows = read_table(file.path, is_caption_header, 'image,caption', file.source.refuse)
        for where, row in rows:
            yield from parse_caption_row(file.source, where, row)
