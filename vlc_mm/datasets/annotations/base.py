"""The base class of annotation formats, its inputs and outputs, and the registry of formats."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.registry import Registry

from vlc_mm.datasets.annotations import text_files
from vlc_mm.datasets.annotations.fields import Box, Span, expecting
from vlc_mm.datasets.annotations.image_info import ImageInfo, read_image_info
from vlc_mm.datasets.images import ByteRange, image_path, read_upright_size
from vlc_mm.errors import InputError, UnreadableImageError
from vlc_mm.files import get_file_signature, open_text

_MAX_NOTES = 5  # Each row may have other unused columns.
FORMATS = Registry('annotation format', scope='vlc_mm')
MAX_LISTED_PROBLEMS = 1000
_HEAD_CHARACTERS = 1 << 20


@dataclass(slots=True)
class Record:
    """One annotation: an image and a text, with whatever else the task needs.

    Only `image` and `text` are always required. Grounding also needs `box`, `boxes` or `phrases`.

    Attributes:
        image: The image's path as a string, either absolute or relative to the image folder.
        text: The caption, referring expression, question or statement.
        where: The file and the line or entry that this came from, for error messages.
        split: The split, such as 'train' or 'val', if the file contains several.
        url: The image's URL, which identifies held-out images across datasets.
        stored: For an image that is not a separate file, its bytes or their position in a shard.
        box: The one object that the whole text refers to, as (x1, y1, x2, y2) in pixels.
        phrases: Pairs of a (start, end) character span of the text and the box of that phrase.
        size: The image's (height, width), if the file states it.
        segmentation: The region's mask, as COCO polygons or a run-length encoding.
        second_image: The right-hand image, for tasks on a pair of images.
        fields: Labels that are copied into the sample, for tasks other than captions and grounding.
            Questions use `gt_answer`, a list of strings. NLVR2 uses `gt_label`, which is 0 or 1.
        boxes: Every object that the whole text refers to, in place of `box`. An empty list means
            that there is no such object. None means that the file does not say.
        box_format: How to read the four numbers of each box: 'xyxy', 'xywh' or 'cxcywh'. The
            dataset's own `box_format` overrides this. Boxes are converted to 'xyxy' after reading.
        categories: For a detection file, the names of all the categories that the image was
            annotated for, whether or not they appear in it. `text` is one of these names. A listed
            category that has no record for this image counts as absent from it.
        crowds: The boxes of regions that contain many objects of the text's category.
    """

    image: str
    text: str
    where: str = ''
    split: str = ''
    url: str = ''
    stored: ByteRange | bytes | None = None
    box: Box | None = None
    phrases: Sequence[tuple[Span, Box]] = ()
    size: tuple[int, int] | None = None
    segmentation: list | dict | None = None
    second_image: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    boxes: Sequence[Box] | None = None
    box_format: str = 'xyxy'
    categories: Sequence[str] = ()
    crowds: Sequence[Box] = ()

    @property
    def images(self) -> tuple[str, ...]:
        """The record's one or two images."""
        return (self.image,) if self.second_image is None else (self.image, self.second_image)

    @property
    def all_boxes(self) -> list[Box]:
        """The boxes of the whole text, of its phrases and of crowds."""
        return [*(self.boxes or ()), *(box for _, box in self.phrases), *self.crowds]


@dataclass
class AnnotationSource:
    """The annotations that a data set asks for, and a tally of what went wrong in reading them.

    Attributes:
        path: A file, a folder or a glob pattern.
        image_root: The folder that image paths are relative to.
        image_info: Visual Genome's `image_data.json`, or Open Images' table of URLs.
        image_name: How a list of URLs was saved: a template of `row`, `shard` and `name`.
        format: The name of the format, or None to detect it for each file.
        layout: What was read, as `check-data` reports it.
        watched: The signature of each file and folder whose change outdates the caption index.
        problems: Messages about the first of the `problem_count` unusable records.
        absent: How many records have an image that was never downloaded.
        shards: How many shards were read. `damaged_shards` of them were cut short or corrupt.
        box_format: What the numbers of a box are, or None to leave that to the format.
        box_units: What they are measured in, or None for pixels.
        label_map: The names of a detection file's categories, by id.
        spellings: The first spelling of each category's name, whatever its case or Unicode form.
        reads_masks: Whether a detection file's masks are needed.
        searches_images: Whether boxes' images may be looked for outside `image_root`.
        lists_problems: Go on past unusable records of any task, and keep every message.
        is_refused: Whether one of the listed problems would otherwise have stopped the reading.
        odd_texts: With `lists_problems`, a message about each text that is kept despite a flaw.
        mends_boxes: Set by a format whose published files have empty and overshooting boxes, which
            are then left out or clipped instead of refused.
        notes: What was assumed in reading, each with whether it is a warning.
        counts: For each thing that was left out or mended, how often, and where first.
        sizes: The (height, width) of the images looked at so far; None for an unreadable one.
    """

    path: Path
    image_root: str = ''
    image_info: Path | None = None
    image_name: str | None = None
    format: str | None = None
    layout: str = ''
    watched: dict[str, list[int] | None] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    problem_count: int = 0
    absent: int = 0
    shards: int = 0
    damaged_shards: int = 0
    box_format: str | None = None
    box_units: str | None = None
    label_map: dict[str, str] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    reads_masks: bool = True
    searches_images: bool = False
    lists_problems: bool = False
    is_refused: bool = False
    odd_texts: list[str] = field(default_factory=list)
    mends_boxes: bool = False
    notes: dict[str, bool] = field(default_factory=dict)
    counts: dict[str, tuple[int, str]] = field(default_factory=dict)
    sizes: dict[str, tuple[int, int] | None] = field(default_factory=dict)

    def watch(self, path: str | Path) -> Path:
        """Make the caption index depend on a file or folder, and return its path."""
        self.watched.setdefault(os.path.abspath(path), get_file_signature(path))
        return Path(path)

    def report(self, problem: str) -> None:
        """Count an unusable record, and keep the message about it."""
        self.problem_count += 1
        if self.lists_problems or len(self.problems) < MAX_LISTED_PROBLEMS:
            self.problems.append(problem)

    @contextmanager
    def reporting(self, where: str, layout: str) -> Iterator[None]:
        """Report what goes wrong with one record, as `expecting` words it, and go on."""
        try:
            with expecting(where, layout):
                yield
        except InputError as error:
            self.report(str(error))

    def refuse(self, error: InputError) -> None:
        """Raise the error of a record that may not be left out, unless `lists_problems`."""
        if not self.lists_problems:
            raise error
        self.is_refused = True
        self.report(str(error))

    @contextmanager
    def refusing(self, where: str, layout: str) -> Iterator[None]:
        """Like `reporting`, for a record that may not be left out."""
        try:
            with expecting(where, layout):
                yield
        except InputError as error:
            self.refuse(error)

    def list_notes(self) -> dict[str, bool]:
        """Return `notes`, and a warning for each of the `counts`."""
        counts = {f'{n:,} {what} (first: {at}).': True for what, (n, at) in self.counts.items()}
        return self.notes | counts

    def note(self, message: str, warn: bool = True) -> None:
        """Keep a message for the user about how the annotations were read."""
        self.notes[message] = warn

    def count(self, what: str, where: str) -> None:
        """Count something that is left out or mended. `what` is worded to follow a number."""
        number, first = self.counts.get(what, (0, where))
        self.counts[what] = number + 1, first

    def note_unused_columns(self, names: Sequence[str]) -> None:
        """Tell the user of a row's columns that have no effect, if there are any."""
        if names and len(self.notes) < _MAX_NOTES:
            self.note(f'the column(s) {", ".join(names)} are not used.', warn=False)

    def find_size(self, record: Record) -> tuple[int, int] | None:
        """Return the (height, width) that a record states, or else its image's, if readable."""
        if record.size:
            return record.size
        if (path := image_path(self.image_root, record.image)) not in self.sizes:
            self.sizes[path] = None
            with suppress(UnreadableImageError):
                self.sizes[path] = read_upright_size(path)
        return self.sizes[path]

    def report_damage(self, shard: Path, error: Exception, remedy: str) -> None:
        """Count a shard that could not be read to its end.

        Raises:
            InputError: If the disk failed. That may pass, so the index must not record it.
        """
        if isinstance(error, OSError) and error.errno is not None:
            raise InputError(f'{shard} cannot be read ({error}). Check the disk.') from error
        self.damaged_shards += 1
        self.report(f'{shard} is cut short or damaged ({error}). {remedy}.')

    def find_genome_table(self, beside: Path) -> None:
        """Set `image_info` to Visual Genome's `image_data.json` near a file, unless it is set."""
        if self.image_info is None:
            folders = (beside.parent, Path(self.image_root), beside.absolute().parent.parent / 'vg')
            candidates = (self.watch(folder / 'image_data.json') for folder in folders)
            self.image_info = next((path for path in candidates if path.is_file()), None)
            vars(self).pop('known_images', None)

    @cached_property
    def known_images(self) -> dict[str, ImageInfo]:
        """The entries of `image_info` by id, which is an image's file name without its suffix."""
        return read_image_info(self.watch(self.image_info)) if self.image_info else {}


class AnnotationFile:
    """The file or folder that a format reads.

    Anything that is parsed during format detection is cached, so `read` does not parse it again.

    Attributes:
        path: The path of the file or folder.
        suffix: The suffix in lower case, such as '.json'. It is empty for a folder.
        source: The state shared by all the files of a dataset. `source.image_root` is the image
            folder, and `source.report(message)` counts a faulty record without stopping.
    """

    def __init__(self, path: Path, source: AnnotationSource) -> None:
        self.path = path
        self.suffix = '' if path.is_dir() else path.suffix.lower()
        self.source = source

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yield `(where, line)` for each line that is not blank. `where` is 'PATH, line N'."""
        return text_files.read_numbered_lines(self.path)

    @cached_property
    def first_line(self) -> str:
        """The first line that is not blank, or '' if there is none."""
        return next((line for _, line in self.lines()), '')

    @cached_property
    def head(self) -> str:
        """The first 2**20 characters of the file, with leading whitespace removed.

        It is '' if the path cannot be read as a file.
        """
        with suppress(OSError, UnicodeError), open_text(self.path, errors='replace') as file:
            return file.read(_HEAD_CHARACTERS).lstrip()
        return ''

    @cached_property
    def json(self) -> Any:
        """The whole file, parsed as JSON."""
        return text_files.read_json(self.path)

    @cached_property
    def keys(self) -> set[str]:
        """Some of the file's JSON keys, in lower case, found without parsing the whole file.

        For a `.json` file, these are the keys at any depth in its first and last 64 KiB. For JSON
        Lines, they are the keys of the first valid line. For any other file, the set is empty.
        """
        if self.suffix == '.json' and self.path.is_file():
            return text_files.sniff_json_keys(self.path)
        if self.suffix in text_files.JSON_LINES:
            with suppress(InputError, StopIteration):  # Reading the file will say what is wrong.
                return set(next(text_files.read_json_lines(self.path, lambda _: None))[1])
        return set()

    def holds_json(self, kind: type) -> bool:
        """Return whether this is a `.json` file whose top level is of the type `kind`."""
        return self.suffix == '.json' and isinstance(self.json, kind)


class AnnotationFormat:
    """The base class of formats. Register a subclass with `@FORMATS.register_module('name')`.

    A subclass must implement `read`. To support automatic detection, also set `suffixes` or
    override `matches`. Your own formats are tried before the built-in ones, so match only your own
    files. If you edit the module that defines your format, the caption indexes that were built with
    the format are rebuilt.

    Attributes:
        tasks: The tasks that can use this format's records: 'captions', 'grounding', 'questions',
            'nlvr2', 'winoground', 'kilogram', or the `task` of your own dataset class.
            `vlc-mm check-data` validates a file as data for `tasks[0]`.
        suffixes: The file suffixes that the default `matches` accepts, in lower case.
        priority: If several formats match a file, the one with the lowest value is used.
        layout: The name that `vlc-mm check-data` prints. The default is the registered name.
        parallel: Whether to read several files at once, each in its own process.
    """

    tasks: tuple[str, ...] = ('captions',)
    suffixes: tuple[str, ...] = ()
    priority = 50
    layout = ''
    parallel = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_custom = not type(self).__module__.startswith('vlc_mm.')

    def matches(self, file: AnnotationFile) -> bool:
        """Return whether this format should read the file.

        Assume that the file contains data for one of `tasks`.
        """
        return file.suffix in self.suffixes

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Return whether the file clearly contains data for `tasks[0]`, when its task is unknown.

        Override this if `matches` would also accept the files of other tasks.
        """
        return self.matches(file)

    def find_shards(self, folder: Path) -> list[Path]:
        """Return the files to read when `ann_file` is a folder of this format's shards."""
        return []

    def read(self, file: AnnotationFile) -> Iterable[Record]:
        """Yield a `Record` for each annotation in the file.

        The caller checks the image paths, texts, boxes and masks. It reports any exception from
        this method as a problem with the file.
        """
        raise NotImplementedError
