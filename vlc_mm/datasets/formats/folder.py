"""A folder of images, each beside a `.txt` file of its captions."""

import os
from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import make_captions, read_saved_url
from vlc_mm.datasets.annotations.text_files import read_lines
from vlc_mm.datasets.annotations.yolo import refuse_yolo_labels
from vlc_mm.datasets.images import IMAGE_SUFFIXES
from vlc_mm.errors import InputError
from vlc_mm.files import walk_visible_files

# Checking more files for edits would slow every start. Folders and faulty files always count.
_MAX_WATCHED_FILES = 20_000


@FORMATS.register_module('folder')
class CaptionFolder(AnnotationFormat):
    """`NAME.jpg` beside `NAME.txt`, which has a caption on each line. Subfolders count."""

    layout = 'images with .txt captions'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept any folder."""
        return file.path.is_dir()

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each line of each image's text file."""
        source = file.source
        refuse_yolo_labels(file.path)
        for folder, names in walk_visible_files(file.path.absolute()):
            source.watch(folder)
            paths = {}
            for name in names:
                stem, suffix = os.path.splitext(name)
                paths[stem, suffix.lower()] = os.path.join(folder, name)
            for (stem, suffix), image in paths.items():
                if suffix not in IMAGE_SUFFIXES:
                    continue
                if (text_file := paths.get((stem, '.txt'))) is None:
                    source.report(f'{image} has no {stem}.txt beside it. Write one, or remove it.')
                    continue
                earlier_problems = source.problem_count
                try:
                    texts = [line for line in read_lines(Path(text_file)) if line.strip()]
                except InputError as error:
                    if isinstance(error.__cause__, OSError):
                        raise
                    source.report(str(error))
                else:
                    url = read_saved_url(paths[stem, '.json']) if (stem, '.json') in paths else ''
                    yield from make_captions(image, texts, text_file, url=url)
                is_faulty = source.problem_count > earlier_problems
                if is_faulty or len(source.watched) < _MAX_WATCHED_FILES:
                    source.watch(text_file)
