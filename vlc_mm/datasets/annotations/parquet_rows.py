"""Reads the rows of a Parquet file of boxes, as Hugging Face's `datasets` writes them."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.text_files import normalise_keys
from vlc_mm.errors import InputError
from vlc_mm.files import get_cache_folder, write_output

_BATCH_ROWS = 64


def peek_parquet_row(path: Path) -> dict:
    """Return a Parquet file's columns as keys, with those of its `objects` as that one's value."""
    with suppress(OSError, pa.ArrowException):
        types = normalise_keys({column.name: column.type for column in parquet.read_schema(path)})
        row: dict[str, Any] = dict.fromkeys(types)
        objects = getattr(types.get('objects'), 'value_type', types.get('objects'))
        if isinstance(objects, pa.StructType):
            row['objects'] = dict.fromkeys(column.name for column in objects)
        return row
    return {}


def _find_class_names(features: Any) -> Iterator[list[str]]:
    """Yield the names of each `ClassLabel` in the features that `datasets` stores."""
    if isinstance(features, dict) and features.get('_type') == 'ClassLabel':
        yield features['names']
    elif isinstance(features, dict | list):
        for child in features.values() if isinstance(features, dict) else features:
            yield from _find_class_names(child)


def _unpack_image(data: bytes, row: dict, source: AnnotationSource) -> str:
    """Save an embedded image in the cache, and return its name there.

    Many rows share an image, and the pictures and the report of a test open it by its path. The
    name depends on the content alone, but keeps any COCO id, by which held-out photos are known.
    """
    folder = get_cache_folder() / 'images'
    source.image_root = str(folder)
    source.note(f'its images are unpacked into {folder}; VLC_MM_CACHE moves that.', warn=False)
    coco_id = re.search(r'(?<!\d)000000\d{6}(?!\d)', str(row.get('file_name')))
    stem = hashlib.blake2b(data, digest_size=12).hexdigest() + (f'_{coco_id[0]}' if coco_id else '')
    name = f'{stem[:2]}/{stem}.{"png" if data.startswith(b"PNG", 1) else "jpg"}'
    if not (folder / name).is_file():
        write_output(folder / name, data)
    return name


def read_parquet_rows(path: Path, source: AnnotationSource) -> Iterator[tuple[str, dict]]:
    """Yield `(where, row)` for each row. An embedded image becomes a path under `image`."""
    try:
        file = parquet.ParquetFile(path)
        features = json.loads((file.schema_arrow.metadata or {}).get(b'huggingface', '{}'))
        if len(class_names := list(_find_class_names(features))) == 1:
            for label, name in enumerate(class_names[0]):
                source.label_map.setdefault(str(label), source.label_map.get(name, name))
        batches = file.iter_batches(_BATCH_ROWS)
        rows = (normalise_keys(row) for batch in batches for row in batch.to_pylist())
        for index, row in enumerate(rows):
            image = row.get('image')
            if isinstance(image, dict):
                row['image'] = image = image.get('bytes') or image.get('path')
            if isinstance(image, bytes):
                row['image'] = _unpack_image(image, row, source)
            yield f'{path}, row {index}', row
    except (OSError, pa.ArrowException) as error:
        raise InputError(f'{path} is cut short or damaged ({error}). Copy it again.') from error
