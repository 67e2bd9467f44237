"""Captions in a JSON list, as ALBEF, BLIP and ViLT publish them."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import parse_caption_row
from vlc_mm.datasets.annotations.fields import number_entries
from vlc_mm.datasets.annotations.text_files import normalise_keys


@FORMATS.register_module('caption_list')
class CaptionList(AnnotationFormat):
    """Captions in a JSON list, such as ALBEF's and BLIP's files and ViLT's `annot.json`.

    Each entry is either an object or a `[PATH, CAPTION]` pair:

    ```json
    [
      {"image": "photos/1.jpg", "caption": "A dog, asleep on a mat"},
      ["photos/2.jpg", "A red bus"]
    ]
    ```

    ```python
    dict(type='ImageCaptionDataset', data_root='my_data', ann_file='train.json')
    ```

    Image paths are absolute, or relative to `data_root`/`data_prefix`. A `caption` may be a list of
    captions. An object may also have a `split` and a `url`. The alternative column names listed
    under `caption_table` also work as keys.
    """

    priority = 80
    layout = 'JSON list'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept any JSON list."""
        return file.holds_json(list)

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each caption of each entry."""
        for where, entry in number_entries(file.path, 'record', file.json):
            with file.source.refusing(where, '{"image": PATH, "caption": TEXT} or [PATH, TEXT]'):
                if isinstance(entry, list):
                    entry = dict(zip(('image', 'caption'), entry, strict=True))
                yield from parse_caption_row(file.source, where, normalise_keys(entry))
