"""Rows with boxes in a JSON list, a CSV, TSV or Parquet file, or a Hugging Face dataset folder."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vlc_mm.datasets.annotations import fields, grounding_rows, text_files
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.parquet_rows import peek_parquet_row, read_parquet_rows
from vlc_mm.datasets.annotations.yolo import refuse_yolo_labels
from vlc_mm.errors import InputError

_METADATA = [f'{depth}metadata.{kind}' for depth in ('', '*/') for kind in ('jsonl', 'csv')]
_SHARDS = ['[!.]*.parquet', 'data/[!.]*.parquet']


def _is_header(names: list[str]) -> bool:
    has_boxes = grounding_rows.names_boxes(names) or 'objects' in names
    return has_boxes and not set(names).isdisjoint(fields.IMAGE_NAMES)


def _read_rows(file: AnnotationFile) -> Iterator[tuple[str, dict]]:
    source = file.source
    if file.suffix == '.parquet':
        source.layout = 'Parquet'
        yield from read_parquet_rows(file.path, source)
    elif file.suffix in text_files.JSON_LINES:
        source.layout = 'JSON Lines'
        yield from grounding_rows.read_json_rows(file)
    elif file.suffix == '.json':
        source.layout = 'JSON list'
        for where, row in fields.number_entries(file.path, 'record', file.json):
            with source.reporting(where, '{"image": PATH, "text": TEXT, "bbox": BOX}'):
                yield where, text_files.normalise_keys(row)
    else:
        yield from text_files.read_table(
            file.path, _is_header, 'image,text,bbox', lambda error: source.report(str(error))
        )


def _holds_boxes(file: AnnotationFile) -> bool:
    """Return whether one of the first rows of a file has an image and boxes."""
    if file.suffix in text_files.TABLE_SUFFIXES:
        with suppress(InputError, StopIteration):
            _, row = next(text_files.read_table(file.path, _is_header, '', lambda _: None))
            return grounding_rows.names_boxes(row) or 'box' in row['objects']
        return False
    is_parquet = file.suffix == '.parquet'
    rows = [peek_parquet_row(file.path)] if is_parquet else grounding_rows.peek_json_rows(file)
    with_image = (row for row in rows if not row.keys().isdisjoint(fields.IMAGE_NAMES))
    return any(map(grounding_rows.has_boxes, with_image))


@FORMATS.register_module('grounding_table')
class GroundingTable(AnnotationFormat):
    """Your own texts and boxes in a CSV, TSV or Parquet file, or in a JSON list.

    ```text
    image,text,x,y,width,height
    photos/1.jpg,the dog on the left,12,40,180,150
    ```

    ```python
    dict(type='GroundingDataset', data_root='my_data', ann_file='train.csv')
    ```

    Each row needs an `image` path relative to `data_root`/`data_prefix`, a `text`, and a box in
    pixels. Give the box in four columns, as above or as `x1`, `y1`, `x2` and `y2`. Or give one
    `bbox` column of `[x, y, width, height]`, written as a JSON list, a Python list or a printed
    NumPy array. That column may also contain a list of boxes, or `[]` for none. A blank box is an
    error.

    A `split` column is optional. A table with a `category` column instead of `text` is read as a
    detection file. All the other keys and synonyms of `grounding_jsonl` work as columns too.

    A text table may be separated by commas, semicolons, tabs or vertical bars. Do not use thousands
    separators: a value such as 1.200 or 1,200 could also be a decimal, so it raises an error if the
    box's other coordinates are integers. A Parquet file may contain the images themselves, as
    described under `grounding_folder`.
    """

    tasks = ('grounding',)
    suffixes = ('.csv', '.tsv', '.txt', '.parquet')
    priority = 45
    layout = 'table'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a table or a JSON list."""
        return super().matches(file) or (file.suffix == '.json' and file.head.startswith('['))

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Look for boxes. Captions come in the same kinds of file."""
        return self.matches(file) and _holds_boxes(file)

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each text of each row."""
        return grounding_rows.parse_rows(file.source, _read_rows(file))


def _list_files(folder: AnnotationFile) -> list[AnnotationFile]:
    """Return a folder's metadata files, or those of its subfolders, or else its Parquet shards."""
    matches = (sorted(folder.path.glob(pattern)) for pattern in (*_METADATA, *_SHARDS))
    return [AnnotationFile(path, folder.source) for path in next(filter(None, matches), [])]


def _read_folder_rows(folder: Path, files: list[AnnotationFile]) -> Iterator[tuple[str, dict]]:
    """Yield the rows of all the files, each with the split that its file is named for."""
    for file in files:
        is_metadata = file.path.stem == 'metadata'
        subfolder = file.path.parent.relative_to(folder).name
        shard = re.fullmatch(r'(.+)-\d+-of-\d+.*', file.path.stem)
        split = subfolder if is_metadata else shard and shard[1]
        for where, row in _read_rows(file):
            if is_metadata and isinstance(name := row.get('file_name'), str):
                row['image'] = os.path.join(subfolder, name)
                file.source.image_root = str(folder)
            yield where, {**row, 'split': row.get('split') or split}


@FORMATS.register_module('grounding_folder')
class GroundingFolder(AnnotationFormat):
    """A grounding or detection dataset from Hugging Face, downloaded into a folder.

    Set `ann_file` to the folder:

    ```python
    dict(type='GroundingDataset', ann_file='data/RefCOCO', split='val', test_mode=True)
    ```

    The folder has one of two layouts:

    - **Images with a `metadata.jsonl` or `metadata.csv`**, in the folder itself or in each of its
      subfolders. Each row has a `file_name` relative to the metadata file. A subfolder's name, such
      as `train/`, gives the split.
    - **Parquet files**, in the folder itself or in `data/`. A file's name, such as
      `val-00000-of-00004.parquet`, gives the split. Embedded images are unpacked once into
      `images/` in `VLC_MM_CACHE`, where each distinct image is stored only once.

    A row has a `text` and a `bbox` of `[x, y, width, height]` in pixels, or any other keys of
    `grounding_jsonl`. A detection dataset has `"objects": {"bbox": [...], "category": [...]}`
    instead. The class names in a Parquet file's schema are used as the label map.

    Two copies of RefCOCO are supported:

    - `lmms-lab/RefCOCO` lists its texts under `answer`. Its `segmentation` is ignored, because it
      is one flat list of coordinates instead of a list of polygons.
    - `jxu124/refcoco` lists its texts under `sentences`. Set `box_format='xyxy'`, and set
      `data_prefix` to the folder of COCO's `train2014` images.

    A folder of YOLO's label files raises an error. Export those labels in COCO's format.
    """

    tasks = ('grounding',)
    priority = 43

    def matches(self, file: AnnotationFile) -> bool:
        """Accept any folder."""
        return file.path.is_dir()

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Look for boxes in its first file."""
        return self.matches(file) and any(map(_holds_boxes, _list_files(file)[:1]))

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each text of each row of each file."""
        if not (files := _list_files(file)):
            refuse_yolo_labels(file.path)
            raise InputError(
                f'{file.path} has no metadata.jsonl and no Parquet files. Name the annotation file.'
            )
        return grounding_rows.parse_rows(file.source, _read_folder_rows(file.path, files))
