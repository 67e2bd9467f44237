"""The base class of the datasets, which locates their files and explains when one is missing."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mmengine.dataset import BaseDataset
from mmengine.logging import print_log

from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.reading import list_formats, load_records
from vlc_mm.datasets.splits import SplitSelector
from vlc_mm.errors import InputError


class FileDataset(BaseDataset):
    """The base class of datasets whose annotations are in one of the registered formats.

    Image paths are relative to `data_root`/`data_prefix`. If neither is set, they are relative to
    the annotation file.

    If the rows of a file have a `split`, its values are not case-sensitive, and are read like this:

    - `train`, `training`, `restval` and an empty value are for training.
    - `val`, `valid`, `validate` and `validation` are for validation. So is `dev`, if the file has
      none of those.
    - Any value that starts with `test` is for testing.
    - Any other value, such as the number of a fold, is used only if you name it in `split`.

    `val_ratio` holds out the images whose paths have the lowest hashes, with all their rows. The
    training set and the validation set each get at least one image. The result does not depend on
    the seed, the machine, the data folder or the order of the rows. Adding images can move a few
    others between the two sets. An NLVR2 pair is assigned by the path of its left image. A training
    pair that shares an image with a held-out pair is left out of both sets, and the log counts it
    under the split `unused`.

    Args:
        ann_file: The annotation file, relative to `data_root`.
        data_root: The folder that contains the dataset.
        data_prefix: The image folder, relative to `data_root`: a name, or `dict(img_path=name)`.
        format: The name of the annotation format. The default is to detect it.
        split: The split to take, a list of splits, or 'all'. Each named split must exist.
            'test_or_val' takes the test splits if there are any, and otherwise 'val'. The default
            is the training rows, or 'val' with `test_mode`. With `test_mode`, a file that has only
            one split, or only test splits, is taken whole by default.
        val_ratio: The fraction of training images to hold out for validation, if the file has no
            validation split. Give the training set and the validation set the same value.
        **kwargs: The other arguments of MMEngine's `BaseDataset`, such as `pipeline`, `test_mode`
            and `indices`.

    Attributes:
        task: The task that a format must support, such as 'captions' or 'grounding'.
        unused_arguments: The arguments that a subclass does not support. Passing one raises an
            error, and the dict maps its name to the advice in the error message.
        missing_remedy: The last sentence of an error about a missing file.
        checked_sources: `vlc-mm check-data` sets this to a list. `read_annotations` then does not
            stop at invalid records. It collects their errors in an `AnnotationSource`, which it
            appends to the list.
        notes: The messages from loading the annotations, such as which records were skipped and
            which texts were truncated.
        logs_notes: Whether to log each note. `check-data` turns this off, and prints the notes
            itself.
    """

    ann_file: str
    task: str
    unused_arguments: ClassVar[dict[str, str]] = {}
    missing_remedy = 'Point the config there: --cfg-options data_root=FOLDER'
    checked_sources: list[AnnotationSource] | None = None
    logs_notes = True

    def __init__(
        self,
        ann_file: str = '',
        data_root: str = '',
        data_prefix: str | dict | None = None,
        *,
        format: str | None = None,
        split: str | Sequence[str] | None = None,
        val_ratio: float | None = None,
        **kwargs: Any,
    ) -> None:
        if format is not None:
            list_formats(self.task, format)  # Rejects a wrong name before any file is looked for.
        given = dict(ann_file=ann_file, data_prefix=data_prefix, split=split, val_ratio=val_ratio)
        unused = self.find_unused(dict(given, filter_cfg=kwargs.get('filter_cfg')))
        for name, remedy in unused.items():
            raise InputError(f'{type(self).__name__} does not use {name}. {remedy}.')
        self.format = format
        self.split_selector = SplitSelector(split, val_ratio, kwargs.get('test_mode', False))
        self.notes: list[str] = []
        prefix = data_prefix if isinstance(data_prefix, dict) else {'img_path': data_prefix or ''}
        ann_file, data_root = os.path.expanduser(ann_file), os.path.expanduser(data_root or '')
        super().__init__(ann_file, data_root=data_root, data_prefix=prefix, **kwargs)

    @classmethod
    def find_unused(cls, arguments: Mapping[str, Any]) -> dict[str, str]:
        """Return the remedy for each of `arguments` that this class accepts and would ignore."""
        if not cls.__module__.startswith('vlc_mm.'):  # A user's subclass may well read them.
            return {}
        remedies = {'filter_cfg': 'Use indices', **cls.unused_arguments}
        unused = {name: remedy for name, remedy in remedies.items() if arguments.get(name)}
        if isinstance(prefix := arguments.get('data_prefix'), dict):
            unused |= {f'data_prefix.{key}': 'Use img_path' for key in prefix if key != 'img_path'}
        return unused

    def log_note(self, message: str, level: int = logging.WARNING) -> None:
        """Log a message about the annotations, and keep it in `notes`."""
        self.notes.append(message)
        if self.logs_notes:
            print_log(f'{self.ann_file or self.data_root}: {message}', 'current', level)

    def log_notes(self, notes: Mapping[str, bool]) -> None:
        """Log those of an `AnnotationSource`'s notes that are not logged already."""
        for message, warn in notes.items():
            if message not in self.notes:
                self.log_note(message, logging.WARNING if warn else logging.INFO)

    @property
    def data_folders(self) -> list[str]:
        """The absolute folders of the images and the annotations, which move with the data."""
        return [os.path.abspath(self.image_root), os.path.dirname(os.path.abspath(self.ann_file))]

    @property
    def image_root(self) -> str:
        """The folder that the annotations' image paths are relative to."""
        return self.data_prefix.get('img_path') or os.path.dirname(self.ann_file)

    def read_annotations(self, path: str | Path) -> list[Record]:
        """Return the records of a file, in this data set's `format` or in the detected one."""
        source = AnnotationSource(Path(path), self.image_root, format=self.format)
        if self.checked_sources is not None:
            source.lists_problems = True
            self.checked_sources.append(source)
        records = load_records(source, self.task)
        self.log_notes(source.list_notes())
        return records

    def select_split(self, records: Sequence[Record]) -> list[Record]:
        """Return the records that `split`, `val_ratio` and `test_mode` ask for, and log that."""
        selector = self.split_selector
        selected, notes = selector.select_records(records, self.ann_file, self.data_folders)
        for message, level in notes:
            self.log_note(message, level)
        return selected

    def expected_layout(self) -> str:
        """Describe where the files should be, to complete the sentence 'Expected ...'."""
        return f'the annotations at {self.ann_file} and the images under {self.image_root or "."}'

    def missing(self, what: str) -> InputError:
        """Return the error to raise for a missing file: `what`, then the layout and the remedy."""
        return InputError(f'{what}. Expected {self.expected_layout()}. {self.missing_remedy}')

    def require_root(self) -> None:
        """Raise an `InputError` if `data_root` is set and is not a folder."""
        if self.data_root and not Path(self.data_root).is_dir():
            raise self.missing(f'The data root {self.data_root} does not exist')

    def require_files(self) -> None:
        """Raise an `InputError` if `data_root` or `ann_file` is set and does not exist."""
        self.require_root()
        if self.ann_file and not os.path.exists(self.ann_file):
            raise self.missing(f'The annotation file {self.ann_file} does not exist')
