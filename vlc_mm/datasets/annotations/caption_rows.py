"""Helpers for caption formats: images with several captions, rows with named columns, URL lists."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.fields import (
    CAPTION_NAMES,
    IMAGE_NAMES,
    expecting,
    get_field,
    get_split,
)
from vlc_mm.datasets.annotations.grounding_rows import has_boxes, names_boxes
from vlc_mm.datasets.annotations.text_files import parse_text_list
from vlc_mm.errors import InputError

IMG2DATASET_NAME = '{shard:05d}/{row:09d}.jpg'
UNREAD_BOXES = 'row(s) have boxes, which are not read for captions'
_ROWS_PER_SHARD = 10_000
_URL_CHECK_INTERVAL = 1000
# As in caption2, caption_2, or caption.1, which is how pandas renames a repeated column.
_NUMBER = re.compile(r'[_.]?\d+$')


def make_captions(image: Any, texts: Any, where: str, **attributes: Any) -> list[Record]:
    """Return a record for each of an image's `texts`, which is one text or a list.

    An empty list gives one record with no text, so that it is reported like an empty caption.
    """
    if not texts or not isinstance(texts, list):
        texts = [texts or None]
    return [Record(image, text, where, **attributes) for text in texts]


def get_url_and_split(row: dict) -> dict[str, str]:
    """Return a row's optional `url` and `split` columns, as attributes of a `Record`."""
    return dict(url=str(row.get('url') or ''), split=get_split(row).lower())


@lru_cache(256)
def find_caption_columns(names: tuple[str, ...]) -> dict[str, list[str]]:
    """Group a row's caption columns by their name without a number, such as 'caption'."""
    groups: dict[str, list[str]] = {}
    for name in names:
        if (stem := _NUMBER.sub('', name)) in CAPTION_NAMES:
            groups.setdefault(stem, []).append(name)
    # OpenCLIP's name for the caption. Beside any other name, it is only a title.
    return groups or ({'caption': ['title']} if 'title' in names else {})


def is_caption_header(names: list[str]) -> bool:
    """Return whether a table's row names an image column and a caption column."""
    return bool(set(names) & set(IMAGE_NAMES) and find_caption_columns(tuple(names)))


@lru_cache(256)
def _describe_unread(names: tuple[str, ...]) -> tuple[list[str], bool]:
    """Return the columns that captions do not use, and whether those may hold boxes."""
    groups = find_caption_columns(names)
    captions = groups.get('caption') or next(iter(groups.values()), [])
    unread = [name for name in names if name not in ('', 'url', 'split', *IMAGE_NAMES, *captions)]
    return unread, names_boxes(unread) or 'objects' in unread


def note_unread_columns(source: AnnotationSource, where: str, row: dict) -> None:
    """Tell the user of a caption row's other columns, and count it if it has boxes."""
    unread, may_have_boxes = _describe_unread(tuple(row))
    if may_have_boxes and has_boxes(row):
        source.count(UNREAD_BOXES, where)
    else:
        source.note_unused_columns(unread)


def get_captions(row: dict, where: str) -> list:
    """Return the captions of a row: those of its numbered columns too, and all those of a list."""
    groups = find_caption_columns(tuple(row))
    captions = []
    for column in get_field(groups or row, CAPTION_NAMES, where):
        value = row[column]
        if isinstance(value, str) and (listed := parse_text_list(value)) is not None:
            value = listed
        if isinstance(value, list):
            captions += value
        elif value not in (None, '') and value == value:  # A table's export writes a gap as NaN.
            captions.append(value)
    return captions


def parse_caption_row(source: AnnotationSource, where: str, row: dict) -> list[Record]:
    """Return the records of a row with an image and a caption column, or report what it lacks."""
    if 'annotator_id' in row and 'image_id' in row:
        source.layout = 'Localized Narratives'
        row = {**row, 'image': f'{row["image_id"]}.jpg'}
    try:
        image, texts = get_field(row, IMAGE_NAMES, where), get_captions(row, where)
    except InputError as error:
        source.report(str(error))
        return []
    note_unread_columns(source, where, row)
    return make_captions(image, texts, where, **get_url_and_split(row))


def read_saved_url(metadata_file: str | Path) -> str:
    """Return the URL in the JSON file that img2dataset saves beside an image, or else ''."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(Path(metadata_file).read_bytes())['url'] or '')
    return ''


def match_downloads(
    source: AnnotationSource, rows: Iterable[tuple[str, str, str]], templates: list[str]
) -> Iterator[Record]:
    """Yield the records of a list of URLs whose image was downloaded, and count the others.

    Args:
        source: Gives the image folder. Its `image_name`, if set, replaces `templates`.
        rows: `(where, url, caption)` for every row of the list, in order.
        templates: The names that an image may have, in terms of `row`, `shard` and `name`.

    Raises:
        InputError: If a spot check finds that an image came from another row's URL.
    """

    @cache
    def list_folder(folder: str) -> set[str]:
        path = source.watch(os.path.join(source.image_root, folder))
        return set(os.listdir(path)) if path.is_dir() else set()

    templates = [source.image_name] if source.image_name else templates
    downloaded = 0
    for row, (where, url, text) in enumerate(rows):
        values = dict(row=row, shard=row // _ROWS_PER_SHARD, name=url.rpartition('/')[2])
        with expecting('image_name', 'a template of {row}, {shard} and {name}'):
            names = [template.format(**values) for template in templates]
        names = [n for n in names if os.path.basename(n) in list_folder(os.path.dirname(n))]
        if not names:
            source.absent += 1
            continue
        if downloaded < 10 or downloaded % _URL_CHECK_INTERVAL == 0:
            image = Path(source.image_root, names[0])
            if (saved_url := read_saved_url(image.with_suffix('.json'))) not in ('', url):
                raise InputError(
                    f'{where} is for {url}, but {image} came from {saved_url}. Set ann_file to the '
                    'folder of downloads instead, which holds its own captions.'
                )
        downloaded += 1
        yield from make_captions(names[0], text, where, url=url)
