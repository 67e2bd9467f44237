"""What a caption reader is given, and what it reports back."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from vlc_mm.datasets.readers.image_info import ImageInfo, read_image_info
from vlc_mm.datasets.readers.records import Caption, checked_image, checked_text
from vlc_mm.errors import InputError

_LISTED_PROBLEMS = 1000


def signature(path: str | Path) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


@dataclass
class AnnotationSource:
    """Annotations to read: a file, a folder or a pattern.

    Attributes:
        image_info: Visual Genome's `image_data.json`, or Open Images' table of URLs.
        image_name: How a list of URLs was saved: a template of `row`, `shard` and `name`.
        watched: The signature of each file and folder whose change outdates what was read.
        problems: The first of the `problem_count` records that cannot be used.
        absent: Records whose image was never downloaded.
    """

    path: Path
    image_root: str = ''
    image_info: Path | None = None
    image_name: str | None = None
    layout: str = ''
    watched: dict[str, list[int] | None] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    problem_count: int = 0
    absent: int = 0
    shards: int = 0
    damaged_shards: int = 0

    def watch(self, path: str | Path) -> Path:
        self.watched.setdefault(os.path.abspath(path), signature(path))
        return Path(path)

    def report(self, problem: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _LISTED_PROBLEMS:
            self.problems.append(problem)

    def report_damage(self, shard: Path, error: Exception, remedy: str) -> None:
        """A fault of the disk may pass, so it must not be remembered as one of the file."""
        if isinstance(error, OSError) and error.errno is not None:
            raise InputError(f'{shard} cannot be read ({error}). Check the disk.') from error
        self.damaged_shards += 1
        self.report(f'{shard} is cut short or damaged ({error}). {remedy}.')

    def find_genome_table(self, beside: Path) -> None:
        """Take Visual Genome's `image_data.json` from a usual place, unless one was named."""
        if self.image_info is None:
            folders = (beside.parent, Path(self.image_root), beside.absolute().parent.parent / 'vg')
            places = (self.watch(folder / 'image_data.json') for folder in folders)
            self.image_info = next((place for place in places if place.is_file()), None)
            vars(self).pop('known_images', None)

    @cached_property
    def known_images(self) -> dict[str, ImageInfo]:
        """By id, which is the image file's name without its suffix."""
        return read_image_info(self.watch(self.image_info)) if self.image_info else {}

    def pairs(self, where: str, image: Any, texts: Any, **facts: Any) -> Iterator[Caption]:
        """A record's pairs. `texts` is one text or a list; an unusable one is reported."""
        for text in texts if isinstance(texts, list) and texts else [texts or None]:
            try:
                yield Caption(
                    checked_image(image, where), checked_text(text, where).strip(), **facts
                )
            except InputError as error:
                self.report(str(error))
