"""Captions in JSON Lines: a user's own, or Open Images' Localized Narratives."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import parse_caption_row
from vlc_mm.datasets.annotations.text_files import JSON_LINES, read_json_lines


@FORMATS.register_module('caption_jsonl')
class CaptionJsonLines(AnnotationFormat):
    """One `{"image": PATH, "caption": TEXT or [TEXT, ...]}` on each line."""

    suffixes = JSON_LINES
    layout = 'JSON Lines'

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each caption of each line."""
        for where, row in read_json_lines(file.path, file.source.refuse):
            yield from parse_caption_row(file.source, where, row)
