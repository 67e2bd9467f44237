"""A folder of images, with their captions in `.txt` files or in Hugging Face's metadata files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.annotations import text_files
from vlc_mm.datasets.annotations.base import (
    FORMATS,
    AnnotationFile,
    AnnotationFormat,
    AnnotationSource,
    Record,
)
from vlc_mm.datasets.annotations.caption_rows import (
    is_caption_header,
    make_captions,
    parse_caption_row,
    read_saved_url,
)
from vlc_mm.datasets.annotations.parquet_rows import read_parquet_rows
from vlc_mm.datasets.annotations.yolo import refuse_yolo_labels
from vlc_mm.datasets.images import IMAGE_SUFFIXES, image_path
from vlc_mm.errors import InputError
from vlc_mm.files import walk_visible_files

METADATA_NAMES = ('metadata.jsonl', 'metadata.csv', 'metadata.parquet')
SPLIT_FOLDER = re.compile(r'train(ing)?|val(id(ation)?)?|dev|test(ing)?', re.IGNORECASE)
# Checking more files for edits would slow every start. Folders and faulty files always count.
_MAX_WATCHED_FILES = 20_000


def _pair_files(folder: str, names: list[str]) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield each image of a folder, with the `.txt` and `.json` files of its name, or None."""
    paths = {}
    for name in names:
        stem, suffix = os.path.splitext(name)
        paths[stem, suffix.lower()] = os.path.join(folder, name)
    for (stem, suffix), image in paths.items():
        if suffix in IMAGE_SUFFIXES:
            yield image, paths.get((stem, '.txt')), paths.get((stem, '.json'))


def has_text_files(root: Path) -> bool:
    """Return whether any image below a folder has a `.txt` file beside it."""
    listings = walk_visible_files(root)
    return any(text_file for listing in listings for _, text_file, _ in _pair_files(*listing))


def _read_text_files(root: Path, source: AnnotationSource) -> Iterator[Record]:
    for folder, names in walk_visible_files(root):
        source.watch(folder)
        for name in set(names).intersection(METADATA_NAMES):
            source.note(f'{Path(folder, name)} is not read, because the images have .txt files.')
        for image, text_file, json_file in _pair_files(folder, names):
            if text_file is None:
                name = f'{Path(image).stem}.txt'
                source.report(f'{image} has no {name} beside it. Write its captions there.')
                continue
            earlier_problems = source.problem_count
            try:
                texts = [line for line in text_files.read_lines(Path(text_file)) if line.strip()]
            except InputError as error:
                if isinstance(error.__cause__, OSError):
                    raise
                source.report(str(error))
            else:
                url = read_saved_url(json_file) if json_file else ''
                yield from make_captions(image, texts, text_file, url=url)
            is_faulty = source.problem_count > earlier_problems
            if is_faulty or len(source.watched) < _MAX_WATCHED_FILES:
                source.watch(text_file)


def _read_metadata_rows(path: Path, source: AnnotationSource) -> Iterator[tuple[str, dict]]:
    if path.suffix == '.jsonl':
        return text_files.read_json_lines(path, source.refuse)
    if path.suffix == '.csv':
        return text_files.read_table(path, is_caption_header, 'file_name,text', source.refuse)
    return read_parquet_rows(path, source)


def _read_metadata(root: Path, files: list[Path], source: AnnotationSource) -> Iterator[Record]:
    """Yield the captions of each file, in the split that their image's folder is named for."""
    source.layout = f'images with {files[0].name}'
    for path in map(source.watch, files):
        for where, row in _read_metadata_rows(path, source):
            if isinstance(name := row.get('file_name'), str) and name.strip():
                row['image'] = image = image_path(str(path.parent), name.strip().replace('\\', '/'))
                folders = Path(os.path.relpath(image, root)).parent.parts
                row['split'] = row.get('split') or next(filter(SPLIT_FOLDER.fullmatch, folders), '')
            yield from parse_caption_row(source, where, row)


@FORMATS.register_module('folder')
class CaptionFolder(AnnotationFormat):
    """A folder of images, with their captions in text files or in Hugging Face's metadata files.

    Set `ann_file` to the folder. Its subfolders are read too.

    ```python
    dict(type='ImageCaptionDataset', ann_file='my_photos')
    ```

    The folder has one of two layouts:

    - **Text files.** Each image `NAME.jpg` has a `NAME.txt` beside it, with one caption on each
      line. img2dataset's `files` output has this layout, and adds a `NAME.json` that gives the
      image's URL.
    - **Metadata files.** A `metadata.jsonl`, `metadata.csv` or `metadata.parquet` has rows with a
      `file_name` and a `text` or `caption`. File names are relative to the metadata file. A row's
      split comes from its `split` column, or else from a subfolder named like `train/` or `val/`.

    If any image has a text file, metadata files are ignored. A folder of YOLO's label files raises
    an error.

    The caption index is rebuilt when a text file changes, but only the first 20,000 text files are
    checked for changes. After you edit any other text file, run `touch` on the folder to force a
    rebuild.
    """

    layout = 'images with .txt captions'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept any folder."""
        return file.path.is_dir()

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each line of each text file, or each caption of the metadata."""
        root, source = file.path.absolute(), file.source
        refuse_yolo_labels(file.path)
        if has_text_files(root):
            return _read_text_files(root, source)
        listings = ((source.watch(folder), names) for folder, names in walk_visible_files(root))
        if files := [
            folder / n for folder, names in listings for n in names if n in METADATA_NAMES
        ]:
            return _read_metadata(root, files, source)
        raise InputError(
            f'{file.path} holds no captions: no image has a .txt file beside it, and there is no '
            'metadata.jsonl. Name the annotation file itself.'
        )
