"""SBU Captions, which lists URLs for the user to download."""

from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import IMG2DATASET_NAME, match_downloads
from vlc_mm.datasets.annotations.fields import expecting
from vlc_mm.datasets.annotations.text_files import TABLE_SUFFIXES, read_lines
from vlc_mm.errors import InputError


def _find_urls_file(path: Path) -> Path | None:
    urls = path.with_name(path.name.replace('_captions.txt', '_urls.txt'))
    return urls if urls != path and urls.is_file() else None


def _read_all_lines(path: Path) -> list[str]:
    """Return the lines, blank ones too, since the two files are paired by line number."""
    return ''.join(read_lines(path)).removesuffix('\n').split('\n')


@FORMATS.register_module('sbu')
class Sbu(AnnotationFormat):
    """The official files of SBU Captions, with images that you download.

    Set `ann_file` to the JSON file, which has the lists `image_urls` and `captions`. Or set it to
    `*_captions.txt`, with the matching `*_urls.txt` beside it.

    ```python
    dict(
        type='ImageCaptionDataset',
        data_root='data/sbu',
        ann_file='sbu-captions-all.json',
        data_prefix='images',
    )
    ```

    Each image must be named after the last part of its URL, or as in img2dataset's `files` output,
    where row 12,345 is `00001/000012345.jpg`. For other names, set the dataset's `image_name`, such
    as `image_name='{row:08d}.jpg'`. Rows are counted from 0. Rows whose image was never downloaded
    are counted and left out.

    If img2dataset wrote tar shards or Parquet files, set `ann_file` to their folder instead. They
    contain their own captions.
    """

    priority = 52
    layout = 'SBU'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept either of the two official forms."""
        if file.holds_json(dict):
            return 'image_urls' in file.json
        return file.suffix in TABLE_SUFFIXES and _find_urls_file(file.path) is not None

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each caption whose image was downloaded."""
        path = file.path
        if urls_file := _find_urls_file(path):
            urls, texts = _read_all_lines(file.source.watch(urls_file)), _read_all_lines(path)
        else:
            with expecting(str(path), 'SBU\'s lists "image_urls" and "captions"'):
                urls, texts = file.json['image_urls'], file.json['captions']
        if len(urls) != len(texts):
            raise InputError(
                f'{path} gives {len(texts)} captions for {len(urls)} URLs. Download it again.'
            )
        rows = ((f'{path}, caption {i + 1}', url.strip(), texts[i]) for i, url in enumerate(urls))
        return match_downloads(file.source, rows, ['{name}', IMG2DATASET_NAME])
