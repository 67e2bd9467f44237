"""A folder of images, each beside a `.txt` of the same name with a caption on each line."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vlc_mm.datasets.readers.records import IMAGE_SUFFIXES, Caption
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.datasets.readers.text_files import text_lines
from vlc_mm.errors import InputError

# Looking at more files would slow every start. Folders and faulty files always count.
_WATCHED_FILES = 20_000


def _url(metadata: str) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(Path(metadata).read_bytes())['url'] or '')
    return ''


def _leads_back(folder: Path) -> bool:
    if not os.path.islink(folder):
        return False
    target = folder.resolve()
    return any(above.resolve().is_relative_to(target) for above in folder.absolute().parents)


def visible_files(root: str | Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder under `root` with its files' names, in order and without the hidden ones."""

    def warn(error: OSError) -> None:
        message = f'The folder {error.filename} cannot be read ({error.strerror}), and is left out.'
        warnings.warn(message, stacklevel=1)

    for folder, subfolders, names in os.walk(root, onerror=warn, followlinks=True):
        visible = (name for name in subfolders if not name.startswith(('.', '__')))
        subfolders[:] = sorted(name for name in visible if not _leads_back(Path(folder, name)))
        yield folder, sorted(name for name in names if name[0] != '.')


def read_folder(source: AnnotationSource, root: Path) -> Iterator[Caption]:
    source.layout = 'images with .txt captions'
    for folder, names in visible_files(root.absolute()):
        source.watch(folder)
        parts = [(*os.path.splitext(name), name) for name in names]
        files = {(stem, suffix.lower()): os.path.join(folder, name) for stem, suffix, name in parts}
        for (stem, suffix), image in files.items():
            if suffix not in IMAGE_SUFFIXES:
                continue
            if (captions := files.get((stem, '.txt'))) is None:
                source.report(f'{image} has no {stem}.txt beside it. Write one, or remove it.')
                continue
            problems = source.problem_count
            try:
                texts = [line for line in text_lines(Path(captions)) if line.strip()]
            except InputError as error:
                if isinstance(error.__cause__, OSError):
                    raise
                source.report(str(error))
            else:
                url = _url(files[stem, '.json']) if (stem, '.json') in files else ''
                yield from source.pairs(captions, image, texts, url=url)
            if len(source.watched) < _WATCHED_FILES or source.problem_count > problems:
                source.watch(captions)
