"""A user's own captions in a CSV or TSV file."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import find_caption_columns, parse_caption_row
from vlc_mm.datasets.annotations.fields import IMAGE_NAMES
from vlc_mm.datasets.annotations.text_files import TABLE_SUFFIXES, read_table


def _is_header(names: list[str]) -> bool:
    return bool(set(names) & set(IMAGE_NAMES) and find_caption_columns(tuple(names)))


@FORMATS.register_module('caption_table')
class CaptionTable(AnnotationFormat):
    """A table with an image and a caption column. It takes any text that no other format does."""

    suffixes = TABLE_SUFFIXES
    priority = 90
    layout = 'table'

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each row below the header."""
        for where, row in read_table(file.path, _is_header, 'image,caption'):
            yield from parse_caption_row(file.source, where, row)
