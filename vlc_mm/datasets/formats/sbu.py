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
    """A JSON object of `image_urls` and `captions`, or `*_captions.txt` beside `*_urls.txt`."""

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
