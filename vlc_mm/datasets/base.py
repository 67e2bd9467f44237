"""What our data sets share: finding the files, and saying so when they are not there."""

import os
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset

from vlc_mm.errors import InputError


class FileDataset(BaseDataset):
    """Takes the arguments of MMEngine's `BaseDataset`; `data_prefix` may be a plain folder name.

    Image paths are relative to `data_root`/`data_prefix`. With neither, they are relative to the
    annotation file.
    """

    ann_file: str

    def __init__(
        self,
        ann_file: str = '',
        data_root: str = '',
        data_prefix: str | dict | None = None,
        **kwargs: Any,
    ) -> None:
        prefix = data_prefix if isinstance(data_prefix, dict) else {'img_path': data_prefix or ''}
        ann_file, data_root = os.path.expanduser(ann_file), os.path.expanduser(data_root or '')
        super().__init__(ann_file, data_root=data_root, data_prefix=prefix, **kwargs)

    @property
    def image_root(self) -> str:
        return self.data_prefix.get('img_path') or os.path.dirname(self.ann_file)

    def expected_layout(self) -> str:
        return f'the annotations at {self.ann_file} and the images under {self.image_root or "."}'

    def missing(self, what: str) -> InputError:
        return InputError(
            f'{what}. Expected {self.expected_layout()}. '
            'Point the config there: --cfg-options data_root=FOLDER'
        )

    def require_root(self) -> None:
        if self.data_root and not Path(self.data_root).is_dir():
            raise self.missing(f'The data root {self.data_root} does not exist')

    def require_files(self) -> None:
        self.require_root()
        if self.ann_file and not Path(self.ann_file).is_file():
            raise self.missing(f'The annotation file {self.ann_file} does not exist')
