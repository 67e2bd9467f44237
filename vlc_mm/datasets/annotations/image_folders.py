"""Finds the images of a grounding file that are not where its data set first looks for them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.images import image_path

_MAX_TRIED_IMAGES = 50


def _list_nearby_folders(file: Path) -> list[str]:
    """Return the folders in which COCO and the labelling tools keep the images of a file."""
    folder = file.absolute().parent
    subset = re.sub('^(instances|person_keypoints)_', '', file.stem)
    parent = folder.parent
    folders = folder, folder / 'images', parent / 'images' / subset, parent / subset
    # `vlc-mm ground --json` names images as they were given to it, from the working folder.
    return list(map(str, (*folders, parent / 'images', parent, Path.cwd())))


def locate_images(records: Sequence[Record], source: AnnotationSource) -> None:
    """Change `source.image_root`, or the records' paths, if that is needed to find any image.

    Other folders are tried only if `source.searches_images`. Failing that, the paths' folders are
    dropped, since Label Studio and others write those of the machine that exported the file.
    """
    paths = list(dict.fromkeys(record.image for record in records))
    tried = paths[:: len(paths) // _MAX_TRIED_IMAGES + 1]
    roots = [source.image_root, *(_list_nearby_folders(source.path) * source.searches_images)]

    def find_root(names: list[str]) -> str | None:
        holders = (r for r in roots if any(os.path.isfile(image_path(r, name)) for name in names))
        return next(holders, None)

    if (root := find_root(tried)) is None:
        are_distinct = len(set(map(os.path.basename, paths))) == len(paths)
        if not are_distinct or (root := find_root(list(map(os.path.basename, tried)))) is None:
            return
        source.note(f'no image is at its path, such as {paths[0]}, so only file names are used.')
        for record in records:
            record.image = os.path.basename(record.image)
    if root != source.image_root:
        source.note(f'the images are taken from {root}; data_prefix changes that.', warn=False)
        source.image_root = root
