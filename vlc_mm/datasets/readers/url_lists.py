"""Conceptual Captions and SBU, which list URLs. Rows that were never downloaded are left out."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from vlc_mm.datasets.readers.records import Caption, expecting
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.datasets.readers.text_files import numbered_lines, text_lines
from vlc_mm.errors import InputError

_ROWS_IN_A_SHARD = 10_000
_IMG2DATASET = '{shard:05d}/{row:09d}.jpg'
_CHECKED_EVERY = 1000


def _is_url(cell: str) -> bool:
    return cell.startswith(('http://', 'https://'))


def _is_header(cells: list[str]) -> bool:
    return sorted(cell.strip().lower() for cell in cells) == ['caption', 'url']


def is_url_table(first_line: str) -> bool:
    cells = first_line.split('\t')
    return len(cells) == 2 and (_is_header(cells) or any(map(_is_url, cells)))


def _require_same_url(image: str, url: str, where: str) -> None:
    """img2dataset notes each image's URL, which shows whether rows and files still line up."""
    saved = url
    with suppress(OSError, ValueError, KeyError):
        saved = json.loads(Path(image).with_suffix('.json').read_bytes())['url']
    if saved != url:
        raise InputError(
            f'{where} is for {url}, but {image} came from {saved}. Set ann_file to the folder of '
            'downloads instead, which holds its own captions.'
        )


def _downloaded(
    source: AnnotationSource, rows: Iterable[tuple[str, str, str]], templates: list[str]
) -> Iterator[Caption]:
    @cache
    def listing(folder: str) -> set[str]:
        path = source.watch(os.path.join(source.image_root, folder))
        return set(os.listdir(path)) if path.is_dir() else set()

    templates, found = [source.image_name] if source.image_name else templates, 0
    for row, (where, url, text) in enumerate(rows):
        fields = dict(row=row, shard=row // _ROWS_IN_A_SHARD, name=url.rpartition('/')[2])
        with expecting('image_name', 'a template of {row}, {shard} and {name}'):
            names = [template.format(**fields) for template in templates]
        name = next((n for n in names if os.path.basename(n) in listing(os.path.dirname(n))), None)
        if name is None:
            source.absent += 1
            continue
        if found < 10 or found % _CHECKED_EVERY == 0:
            _require_same_url(os.path.join(source.image_root, name), url, where)
        found += 1
        yield from source.pairs(where, name, text, url=url)


def read_url_table(source: AnnotationSource, path: Path) -> Iterator[Caption]:
    """CC3M's rows are the caption, a tab and the URL; CC12M's are the other way round."""
    source.layout = 'Conceptual Captions'

    def rows() -> Iterator[tuple[str, str, str]]:
        for where, line in numbered_lines(path):
            cells = line.split('\t')
            if _is_header(cells):
                continue
            if len(cells) < 2:  # Going on would pair every later caption with the wrong image.
                raise InputError(f'{where} is not a caption and a URL with a tab between. Mend it.')
            url = cells.pop(0 if _is_url(cells[0]) else -1)
            yield where, url.strip(), ' '.join(cells)

    return _downloaded(source, rows(), [_IMG2DATASET])


def _sbu(
    source: AnnotationSource, path: Path, urls: list[str], texts: list[str]
) -> Iterator[Caption]:
    source.layout = 'SBU'
    if len(urls) != len(texts):
        raise InputError(
            f'{path} gives {len(texts)} captions for {len(urls)} URLs. Download it again.'
        )
    pairs = enumerate(zip(urls, texts, strict=True), 1)
    rows = ((f'{path}, caption {number}', url.strip(), text) for number, (url, text) in pairs)
    return _downloaded(source, rows, ['{name}', _IMG2DATASET])


def read_sbu_json(source: AnnotationSource, path: Path, content: dict) -> Iterator[Caption]:
    with expecting(str(path), 'SBU\'s lists "image_urls" and "captions"'):
        return _sbu(source, path, content['image_urls'], content['captions'])


def sbu_urls_file(path: Path) -> Path | None:
    urls = path.with_name(path.name.replace('_captions.txt', '_urls.txt'))
    return urls if urls != path and urls.is_file() else None


def read_sbu_text(source: AnnotationSource, path: Path, urls: Path) -> Iterator[Caption]:
    def lines(file: Path) -> list[str]:
        return ''.join(text_lines(file)).removesuffix('\n').split('\n')

    return _sbu(source, path, lines(source.watch(urls)), lines(path))
