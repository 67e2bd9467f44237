"""Conceptual Captions (CC3M and CC12M), which list URLs for the user to download."""

from collections.abc import Iterator
from itertools import islice

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import IMG2DATASET_NAME, match_downloads
from vlc_mm.datasets.annotations.text_files import TABLE_SUFFIXES
from vlc_mm.errors import InputError

_SNIFFED_LINES = 20


def _is_url(cell: str) -> bool:
    return cell.startswith(('http://', 'https://'))


def _is_header(cells: list[str]) -> bool:
    return sorted(cell.strip().lower() for cell in cells) == ['caption', 'url']


def _read_rows(file: AnnotationFile) -> Iterator[tuple[str, str, str]]:
    for where, line in file.lines():
        cells = line.split('\t')
        if _is_header(cells):
            continue
        if len(cells) < 2:  # Going on would pair every later caption with the wrong image.
            problem = f'{where} is not a caption and a URL with a tab between. Fix it.'
            file.source.refuse(InputError(problem))
            cells.append('')
        url = cells.pop(0 if _is_url(cells[0]) else -1)
        yield where, url.strip(), ' '.join(cells)


@FORMATS.register_module('conceptual_captions')
class ConceptualCaptions(AnnotationFormat):
    """The TSV files of Conceptual Captions (CC3M and CC12M), with images that you download.

    Each line has a caption and a URL, in either order, separated by a tab. A header is optional.

    ```python
    dict(
        type='ImageCaptionDataset',
        data_root='data/cc3m',
        ann_file='Train_GCC-training.tsv',
        data_prefix='images',
    )
    ```

    Images are matched to lines by row number, counted from 0. They must be named as in
    img2dataset's `files` output, with 10,000 rows in each subfolder: row 12,345 is
    `00001/000012345.jpg`. For other names, set the dataset's `image_name`, such as
    `image_name='{row:08d}.jpg'`. Rows whose image was never downloaded are counted and left out.

    If img2dataset wrote tar shards or Parquet files, set `ann_file` to their folder instead. They
    contain their own captions.
    """

    priority = 70
    layout = 'Conceptual Captions'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a text file of two columns, one of which holds URLs, past any faulty line."""
        lines = islice(file.lines(), _SNIFFED_LINES) if file.suffix in TABLE_SUFFIXES else ()
        cells = next((line.split('\t') for _, line in lines if '\t' in line), [])
        return len(cells) == 2 and (_is_header(cells) or any(map(_is_url, cells)))

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each row whose image was downloaded."""
        return match_downloads(file.source, _read_rows(file), [IMG2DATASET_NAME])
