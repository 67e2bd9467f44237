"""Captions in JSON Lines: a user's own, or Open Images' Localized Narratives."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import parse_caption_row
from vlc_mm.datasets.annotations.text_files import JSON_LINES, read_json_lines


@FORMATS.register_module('caption_jsonl')
class CaptionJsonLines(AnnotationFormat):
    """Your own captions in JSON Lines (`.jsonl` or `.ndjson`), with one object on each line.

    ```json
    {"image": "photos/1.jpg", "caption": "A dog, asleep on a mat"}
    {"image": "photos/2.jpg", "caption": ["A red bus", "A bus at a stop"], "split": "val"}
    ```

    ```python
    dict(type='ImageCaptionDataset', data_root='my_data', ann_file='train.jsonl')
    ```

    - `image` is the image's path, relative to `data_root`/`data_prefix`.
    - `caption` is one caption or a list. Numbered keys such as `caption2` add more.
    - `split` is optional: `train`, `val` or `test`.
    - `url` is optional. It lets pretraining recognize the test images of other datasets.

    Keys are not case-sensitive. The alternative column names listed under `caption_table` also work
    as keys.

    This format also reads Open Images' Localized Narratives, whose lines have an `annotator_id`
    and an `image_id`. Set `data_prefix` to the folder that contains `IMAGE_ID.jpg`. Set
    `image_info` to Open Images' CSV file of URLs, so that held-out images can be recognized.
    """

    suffixes = JSON_LINES
    layout = 'JSON Lines'

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each caption of each line."""
        for where, row in read_json_lines(file.path, file.source.refuse):
            yield from parse_caption_row(file.source, where, row)
