"""Recognises a layout of captions, and hands it to its reader."""

import glob
from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.readers import columnar, url_lists
from vlc_mm.datasets.readers.coco_captions import read_coco_captions, read_karpathy
from vlc_mm.datasets.readers.flickr import is_flickr, read_flickr
from vlc_mm.datasets.readers.folders import read_folder
from vlc_mm.datasets.readers.records import Caption
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.datasets.readers.tar_shards import read_tar_shards
from vlc_mm.datasets.readers.text_files import JSON_LINES, numbered_lines, read_json
from vlc_mm.datasets.readers.user_files import read_caption_list, read_caption_rows
from vlc_mm.datasets.readers.visual_genome import read_gqa, read_visual_genome
from vlc_mm.datasets.readers.vqa import read_vqa
from vlc_mm.errors import InputError


def _first_keys(entries: object) -> set:
    first = next(iter(entries), None) if isinstance(entries, list) else None
    return set(first) if isinstance(first, dict) else set()


def _read_json(source: AnnotationSource, path: Path) -> Iterator[Caption]:
    content = read_json(path)
    if isinstance(content, list):
        is_genome = _first_keys(content) & {'regions', 'qas'}
        return (read_visual_genome if is_genome else read_caption_list)(source, path, content)
    if isinstance(content, dict):
        if 'sentences' in _first_keys(content.get('images')):
            return read_karpathy(source, path, content)
        if 'questions' in content:
            return read_vqa(source, path, content)
        if 'image_urls' in content:
            return url_lists.read_sbu_json(source, path, content)
        if 'imageId' in _first_keys([next(iter(content.values()), None)]):
            return read_gqa(source, path, content)
    return read_coco_captions(source, path, content)


def _read_text(source: AnnotationSource, path: Path) -> Iterator[Caption]:
    if urls := url_lists.sbu_urls_file(path):
        return url_lists.read_sbu_text(source, path, urls)
    _, first_line = next(numbered_lines(path), ('', ''))
    if is_flickr(first_line):
        return read_flickr(source, path)
    if url_lists.is_url_table(first_line):
        return url_lists.read_url_table(source, path)
    return read_caption_rows(source, path)


def _read_file(source: AnnotationSource, path: Path) -> Iterator[Caption]:
    suffix = path.suffix.lower()
    if suffix == '.json':
        return _read_json(source, path)
    if suffix in JSON_LINES:
        return read_caption_rows(source, path)
    if suffix in ('.csv', '.tsv', '.txt', '.token'):
        return _read_text(source, path)
    if suffix in ('.arrow', '.parquet'):
        return columnar.read_columnar(source, path)
    raise InputError(
        f'{path} has an unknown suffix. Unpack or export it, and give a folder or a .json, .jsonl, '
        '.csv, .tsv, .token, .tar, .parquet or .arrow file.'
    )


def matching_files(pattern: str | Path) -> list[Path]:
    if Path(pattern).exists():
        return [Path(pattern)]
    return [Path(match) for match in sorted(glob.glob(str(pattern)))]


def _shards_in(folder: Path) -> list[Path]:
    def ending(suffix: str) -> list[Path]:
        return sorted(folder.glob(f'[!.]*{suffix}'))

    tables = ending('.parquet')
    return ending('.tar') or ending('.arrow') or tables * any(map(columnar.holds_images, tables))


def read_captions(source: AnnotationSource) -> Iterator[Caption]:
    """Every usable pair. A record that cannot be used is reported to `source`."""
    tars = []
    for match in map(source.watch, matching_files(source.path)):
        shards = _shards_in(match) if match.is_dir() else [match]
        if not shards:
            yield from read_folder(source, match)
        for shard in map(source.watch, shards):
            if shard.suffix.lower() == '.tar':
                tars.append(shard)
            else:
                yield from _read_file(source, shard)
    if tars:
        yield from read_tar_shards(source, tars)
