"""Finds what `check-data` was not told: a folder's annotation files, and a file's images."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from vlc_mm.datasets.annotations.reading import list_formats
from vlc_mm.datasets.formats.folder import METADATA_NAMES, SPLIT_FOLDER, has_text_files
from vlc_mm.datasets.images import IMAGE_SUFFIXES, image_path

_SUFFIXES = ('.jsonl', '.ndjson', '.json', '.csv', '.tsv', '.parquet', '.token', '.p')
# These are more often something else, so their names must say what they are.
_DOUBTFUL_SUFFIXES = ('.txt', '.pth')
# Where COCO, the labelling tools and KiloGram keep annotations, besides a folder for each split.
_SUBFOLDERS = ('annotations', 'texts', 'texts/controlled', 'texts/random')
_SPLIT_WORD = re.compile(rf'(?<![a-z])({SPLIT_FOLDER.pattern}|test[ab])(?![a-z])', re.IGNORECASE)
_MAX_SUBFOLDERS = 100
_MAX_TRIED_IMAGES = 20


def _list_subfolders(folder: Path) -> list[Path]:
    """Return the subfolders among a folder's first entries. It may hold a million photos."""
    with suppress(OSError), os.scandir(folder) as entries:
        folders = (Path(e) for e in islice(entries, 10_000) if e.is_dir() and e.name[0] != '.')
        return sorted(islice(folders, _MAX_SUBFOLDERS))
    return []


def _may_be_annotations(path: Path) -> bool:
    if path.suffix.lower() in _DOUBTFUL_SUFFIXES:
        return bool(_SPLIT_WORD.search(path.stem) or re.search('caption|token', path.stem.lower()))
    return path.suffix.lower() in _SUFFIXES and path.name not in METADATA_NAMES


def _is_data_set(folder: Path) -> bool:
    """Return whether a folder is read as a whole: it has shards, metadata or caption files."""
    metadata = (folder.glob(f'{depth}{name}') for depth in ('', '*/') for name in METADATA_NAMES)
    shards = (format.find_shards(folder) for format in list_formats())
    return any(map(any, metadata)) or any(shards) or has_text_files(folder)


def _list_annotations(folder: Path) -> list[Path]:
    """Return a folder's annotation files, without those that belong to one image."""
    files = [path for path in sorted(folder.glob('[!.]*')) if path.suffix]
    stems = {path.stem for path in files if path.suffix.lower() in IMAGE_SUFFIXES}
    return [path for path in files if path.stem not in stems and _may_be_annotations(path)]


def name_split(file: Path, folder: Path) -> str:
    """Return the word for a split, such as 'train', in a file's path below `folder`; else ''."""
    match = _SPLIT_WORD.search(str(file.relative_to(folder)))
    return match[0].lower() if match else ''


def find_annotation_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the annotation files to check in a folder, and those to pass over.

    Where some are named for a split, the others are label maps and the like. There are none to
    check in a folder that is itself a data set.
    """
    splits = [path for path in _list_subfolders(folder) if SPLIT_FOLDER.fullmatch(path.name)]
    folders = folder, *(folder / name for name in _SUBFOLDERS), *splits
    files = [file for path in folders for file in _list_annotations(path)]
    chosen = [file for file in files if name_split(file, folder)]
    if all(file.suffix == '.parquet' for file in chosen) and _is_data_set(folder):
        return [], [file for file in files if file.suffix != '.parquet']
    chosen = chosen or files
    return chosen, [file for file in files if file not in chosen]


def find_class_folders(folder: Path) -> dict[str, dict]:
    """Return a data set's config for each split of a folder laid out as ImageNet's is."""
    configs = {}
    for split in filter(lambda path: SPLIT_FOLDER.fullmatch(path.name), _list_subfolders(folder)):
        config = dict(type='CustomDataset', data_root=str(folder), data_prefix=split.name)
        classes = [path.name for path in _list_subfolders(split)]
        if (folder / 'meta' / f'{split.name}.txt').is_file():
            configs[split.name] = dict(config, ann_file=f'meta/{split.name}.txt')
        elif len(classes) > 1 and 'images' not in classes:
            configs[split.name] = config
    if not configs and any(re.fullmatch(r'n\d{8}', path.name) for path in _list_subfolders(folder)):
        return {'all': dict(type='CustomDataset', data_root=str(folder))}
    return configs


def find_image_root(file: Path, names: Sequence[str], min_share: float = 0) -> str | None:
    """Return the folder near an annotation file that holds the most of a sample of its images.

    There is none unless it holds more than `min_share` of them.
    """
    names = names[:: len(names) // _MAX_TRIED_IMAGES + 1]

    def count_images(folder: Path) -> int:
        return sum(os.path.isfile(image_path(str(folder), name)) for name in names)

    if count_images(file.parent):
        return str(file.parent)
    parents = [file.parent, *file.absolute().parents[1:3]]
    children = [path for parent in parents[:2] for path in _list_subfolders(parent)]
    nested = [path for child in children for path in _list_subfolders(child)[:10]]
    # Each split's images may have the same names, so a folder that the file is named for wins.
    best = max(
        parents + children + nested, key=lambda path: (count_images(path), path.name in file.stem)
    )
    return str(best) if count_images(best) > min_share * len(names) else None
