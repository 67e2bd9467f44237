"""The base class of our data sets: it locates the files, and explains when they are missing."""

import os
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset

from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.reading import list_formats, load_records
from vlc_mm.errors import InputError


class FileDataset(BaseDataset):
    """An MMEngine `BaseDataset` whose annotations are in one of the registered formats.

    Image paths are relative to `data_root`/`data_prefix`. With neither, they are relative to the
    annotation file.

    Args:
        ann_file: The annotations, relative to `data_root`.
        data_root: The folder that holds the data set.
        data_prefix: The image folder, relative to `data_root`: a name, or `dict(img_path=name)`.
        format: The name of the annotations' format. The default is to detect it.
        **kwargs: The other arguments of `BaseDataset`, such as `pipeline` and `test_mode`.

    Attributes:
        task: What the subclass needs of a format, such as 'captions' or 'grounding'.
    """

    ann_file: str
    task: str

    def __init__(
        self,
        ann_file: str = '',
        data_root: str = '',
        data_prefix: str | dict | None = None,
        *,
        format: str | None = None,
        **kwargs: Any,
    ) -> None:
        if format is not None:
            list_formats(self.task, format)  # Rejects a wrong name before any file is looked for.
        self.format = format
        prefix = data_prefix if isinstance(data_prefix, dict) else {'img_path': data_prefix or ''}
        ann_file, data_root = os.path.expanduser(ann_file), os.path.expanduser(data_root or '')
        super().__init__(ann_file, data_root=data_root, data_prefix=prefix, **kwargs)

    @property
    def image_root(self) -> str:
        """The folder that the annotations' image paths are relative to."""
        return self.data_prefix.get('img_path') or os.path.dirname(self.ann_file)

    def read_annotations(self, path: str | Path) -> list[Record]:
        """Return the records of a file, in this data set's `format` or in the detected one."""
        source = AnnotationSource(Path(path), self.image_root, format=self.format)
        return load_records(source, self.task)

    def expected_layout(self) -> str:
        """Describe where the files should be, to complete the sentence 'Expected ...'."""
        return f'the annotations at {self.ann_file} and the images under {self.image_root or "."}'

    def missing(self, what: str) -> InputError:
        """Return the error to raise for a missing file: `what`, then the layout and the remedy."""
        return InputError(
            f'{what}. Expected {self.expected_layout()}. '
            'Point the config there: --cfg-options data_root=FOLDER'
        )

    def require_root(self) -> None:
        """Raise an `InputError` if `data_root` is set and is not a folder."""
        if self.data_root and not Path(self.data_root).is_dir():
            raise self.missing(f'The data root {self.data_root} does not exist')

    def require_files(self) -> None:
        """Raise an `InputError` if `data_root` or `ann_file` is set and does not exist."""
        self.require_root()
        if self.ann_file and not os.path.exists(self.ann_file):
            raise self.missing(f'The annotation file {self.ann_file} does not exist')
