"""Winoground's `examples.jsonl`."""

from collections.abc import Iterator
from itertools import product

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import check_png_name, get_split
from vlc_mm.datasets.annotations.text_files import read_json_lines


@FORMATS.register_module('winoground')
class Winoground(AnnotationFormat):
    """JSON Lines with `caption_0`, `caption_1`, `image_0` and `image_1`."""

    tasks = ('winoground',)
    priority = 21
    layout = 'Winoground'

    def matches(self, file: AnnotationFile) -> bool:
        """Look for numbered captions and images."""
        return {'caption_0', 'image_1'} <= file.keys

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a `group` of four records a line. Caption c with image i has place 2c + i."""
        for group, (where, row) in enumerate(read_json_lines(file.path, file.source.refuse)):
            with file.source.refusing(where, '"caption_0", "caption_1", "image_0" and "image_1"'):
                texts = [row[f'caption_{side}'] for side in (0, 1)]
                images = [check_png_name(row[f'image_{side}'], where) for side in (0, 1)]
                fields = dict(group=group, subset=str(row.get('collapsed_tag') or ''))
                split = get_split(row)
                for position, (text, image) in enumerate(product(texts, images)):
                    yield Record(image, text, where, split, fields=dict(fields, place=position))
