"""Winoground's `examples.jsonl`."""

from collections.abc import Iterator
from itertools import product

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import check_png_name, get_split
from vlc_mm.datasets.annotations.text_files import read_json_lines


@FORMATS.register_module('winoground')
class Winoground(AnnotationFormat):
    """Winoground's `examples.jsonl`, in which each line has two captions and two images.

    Put the file and the unpacked `images/` folder in `data_root`:

    ```python
    dict(type='WinogroundDataset', data_root='data/winoground')
    ```

    Each line has `caption_0`, `caption_1`, `image_0` and `image_1`. Caption 0 describes image 0,
    and caption 1 describes image 1. The images are PNG files, whose names may leave out the `.png`.
    If a line has a `collapsed_tag`, scores are also reported for each tag.
    """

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
