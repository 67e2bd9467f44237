"""ViLT's Arrow files and img2dataset's Parquet, which hold the images themselves."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from vlc_mm.datasets.images import ByteRange
from vlc_mm.datasets.readers.records import Caption
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.datasets.readers.text_files import normal_name
from vlc_mm.datasets.readers.user_files import CAPTION_NAMES, caption_pairs, field, optional_facts
from vlc_mm.errors import InputError

_ROWS_AT_ONCE = 256


def _is_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):  # Hugging Face's datasets wrap an image with its path.
        return kind.get_field_index('bytes') >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _image_column(schema: Any) -> str | None:
    return next((column.name for column in schema if _is_bytes(column.type)), None)


def holds_images(path: Path) -> bool:
    """img2dataset also writes a Parquet file of metadata alone beside every shard."""
    try:
        return _image_column(parquet.read_schema(path)) is not None
    except (OSError, pa.ArrowException):
        return False


def _batches(path: Path) -> Iterator[tuple[Any, Any]]:
    """Each batch of rows, with the mapped file in which its buffers may lie."""
    if path.suffix.lower() == '.parquet':
        yield from ((b, None) for b in parquet.ParquetFile(path).iter_batches(_ROWS_AT_ONCE))
        return
    mapped = pa.memory_map(str(path)).read_buffer()
    if mapped[:6].to_pybytes() == b'ARROW1':
        reader = pa.ipc.open_file(mapped)
        yield from ((reader.get_batch(n), mapped) for n in range(reader.num_record_batches))
    else:
        yield from ((batch, mapped) for batch in pa.ipc.open_stream(mapped))


def _images(column: Any, path: Path, mapped: Any) -> Iterator[ByteRange | bytes | None]:
    """Uncompressed Arrow holds an image's bytes as they are, so their place is enough."""
    if pa.types.is_struct(column.type):
        column = column.field('bytes')
    _, offsets, data = column.buffers()
    start = data.address - mapped.address if mapped is not None and data is not None else -1
    if start < 0 or start >= mapped.size:
        yield from (value.as_py() or None for value in column)
        return
    width = np.int64 if pa.types.is_large_binary(column.type) else np.int32
    edges = np.frombuffer(offsets, width)[column.offset :][: len(column) + 1].tolist()
    for begin, end in pairwise(edges):
        yield ByteRange(str(path), start + begin, end - begin) if end > begin else None


def _read_rows(source: AnnotationSource, path: Path) -> Iterator[Caption]:
    number = 0
    for batch, mapped in _batches(path):
        pixels = _image_column(batch.schema)
        names = [column.name for column in batch.schema if not _is_bytes(column.type)]
        images = _images(batch.column(pixels), path, mapped) if pixels else None
        for stored_row in batch.select(names).to_pylist():
            row = {normal_name(name): value for name, value in stored_row.items()}
            where, number = f'{path}, row {number}', number + 1
            if images is None:
                yield from caption_pairs(source, where, row)
            elif (stored := next(images)) is None:
                source.absent += 1
            else:
                ids = (row.get(key) for key in ('image_id', 'key'))
                name = f'{path}/{next((i for i in ids if i is not None), number - 1)}'
                texts = field(row, CAPTION_NAMES, where)
                yield from source.pairs(where, name, texts, stored=stored, **optional_facts(row))


def read_columnar(source: AnnotationSource, path: Path) -> Iterator[Caption]:
    source.layout = path.suffix[1:].capitalize()
    source.shards += 1
    if re.match(r'(pretrain_)?(vg|gqa|vgqa)(?![a-z])', path.name):  # As ViLT and VLC name them.
        source.find_genome_table(path)
    try:
        yield from _read_rows(source, path.absolute())
    except InputError:
        raise
    except (OSError, pa.ArrowException) as error:
        source.report_damage(path, error, 'Copy it again')
