"""Arrow and Parquet files of captions, which usually contain the images too."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from vlc_mm.datasets.annotations import caption_rows
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.text_files import normalise_keys
from vlc_mm.datasets.images import ByteRange

_BATCH_ROWS = 256


def _is_bytes(data_type: Any) -> bool:
    if pa.types.is_struct(data_type):  # Hugging Face's datasets wrap an image with its path.
        return data_type.get_field_index('bytes') >= 0
    return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)


def _find_image_column(schema: Any) -> str | None:
    return next((column.name for column in schema if _is_bytes(column.type)), None)


def _holds_images(path: Path) -> bool:
    try:
        return _find_image_column(parquet.read_schema(path)) is not None
    except (OSError, pa.ArrowException):
        return False


def _read_batches(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield each batch of rows, with the memory-mapped file in which its buffers may lie."""
    if path.suffix.lower() == '.parquet':
        yield from ((batch, None) for batch in parquet.ParquetFile(path).iter_batches(_BATCH_ROWS))
        return
    mapped = pa.memory_map(str(path)).read_buffer()
    if mapped[:6].to_pybytes() == b'ARROW1':
        reader = pa.ipc.open_file(mapped)
        yield from ((reader.get_batch(n), mapped) for n in range(reader.num_record_batches))
    else:
        yield from ((batch, mapped) for batch in pa.ipc.open_stream(mapped))


def _locate_images(column: Any, path: Path, mapped: Any) -> Iterator[ByteRange | bytes | None]:
    """Yield each image's position in an uncompressed Arrow file, or else its bytes."""
    if pa.types.is_struct(column.type):
        column = column.field('bytes')
    _, offsets, data = column.buffers()
    start = data.address - mapped.address if mapped is not None and data is not None else -1
    if start < 0 or start >= mapped.size:
        yield from (value.as_py() or None for value in column)
        return
    dtype = np.int64 if pa.types.is_large_binary(column.type) else np.int32
    edges = np.frombuffer(offsets, dtype)[column.offset :][: len(column) + 1].tolist()
    for begin, end in pairwise(edges):
        yield ByteRange(str(path), start + begin, end - begin) if end > begin else None


def _read_rows(file: AnnotationFile) -> Iterator[Record]:
    path = file.path.absolute()
    first_row = 0
    for batch, mapped in _read_batches(path):
        image_column = _find_image_column(batch.schema)
        names = [column.name for column in batch.schema if not _is_bytes(column.type)]
        images = _locate_images(batch.column(image_column), path, mapped) if image_column else None
        rows = map(normalise_keys, batch.select(names).to_pylist())
        for index, row in enumerate(rows, first_row):
            where = f'{path}, row {index}'
            if images is None:
                yield from caption_rows.parse_caption_row(file.source, where, row)
            elif (stored := next(images)) is None:
                file.source.absent += 1
            else:
                ids = (row.get('image_id'), row.get('key'), index)
                name = f'{path}/{next(value for value in ids if value is not None)}'
                texts = caption_rows.get_captions(row, where)
                caption_rows.note_unread_columns(file.source, where, row)
                extras = caption_rows.get_url_and_split(row)
                yield from caption_rows.make_captions(name, texts, where, stored=stored, **extras)
        first_row += len(batch)


@FORMATS.register_module('columnar')
class Columnar(AnnotationFormat):
    """Captions in Arrow or Parquet files, as ViLT, img2dataset and Hugging Face write them.

    Set `ann_file` to one file, to a folder of files or to a glob pattern:

    ```python
    dict(type='ImageCaptionDataset', data_root='data', ann_file='arrow/sbu_*.arrow')
    ```

    A file needs a `caption` column, which contains one caption or a list in each row. The images
    are read from the first binary column. If the file has no binary column, an `image` column must
    give paths relative to `data_root`/`data_prefix`. The columns `split` and `url` are optional.
    The alternative column names listed under `caption_table` also work. A row with no image bytes
    is counted and left out.

    Images in an uncompressed Arrow file are read in place. Images in Parquet or compressed Arrow
    cannot be read one at a time, so they are **copied into the index** in `VLC_MM_CACHE`. Make
    sure that this folder has room for them.

    ViLT's Arrow files contain no URLs, so their held-out images are recognized by id alone. For a
    Visual Genome or GQA file, such as `vg.arrow`, put `image_data.json` beside it or in `../vg`.
    """

    suffixes = ('.arrow', '.parquet')
    priority = 70

    def find_shards(self, folder: Path) -> list[Path]:
        """Return the folder's Arrow files, or else its Parquet files if they hold images."""
        if arrow_files := sorted(folder.glob('[!.]*.arrow')):
            return arrow_files
        # img2dataset also writes Parquet files of metadata alone beside its other outputs.
        parquet_files = sorted(folder.glob('[!.]*.parquet'))
        return parquet_files if any(map(_holds_images, parquet_files)) else []

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each caption of each row, up to any damage."""
        file.source.layout = file.suffix[1:].capitalize()
        file.source.shards += 1
        if re.match(r'(pretrain_)?(vg|gqa|vgqa)(?![a-z])', file.path.name):  # ViLT's names.
            file.source.find_genome_table(file.path)
        try:
            yield from _read_rows(file)
        except (OSError, pa.ArrowException) as error:
            file.source.report_damage(file.path, error, 'Copy it again')
