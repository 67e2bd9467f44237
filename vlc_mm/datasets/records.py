"""Data sets whose annotations are a modest list of records."""

import os
from collections.abc import Iterable

from vlc_mm.datasets.base import FileDataset
from vlc_mm.errors import InputError


def paths_of(record: dict) -> list[str]:
    paths = record['img_path']
    return [paths] if isinstance(paths, str) else paths


class RecordDataset(FileDataset):
    """A subclass reads records. Each has an `img_path`, or a list of them, and says `where` it is.

    An evaluation with a missing image stops here, and not hours later.
    """

    task: str
    label_keys: tuple[str, ...] = ()

    def read_records(self) -> Iterable[dict]:
        raise NotImplementedError

    def checked_records(self) -> list[dict]:
        self.require_files()
        records = list(self.read_records())
        if not records:
            raise InputError(
                f'{self.ann_file or self.data_root} holds no records. Check that it is the right '
                'file.'
            )
        for record in records if self.label_keys and not self.test_mode else ():
            if not any(key in record for key in self.label_keys):
                raise InputError(
                    f'{record["where"]} has no answer to train on. Give it one, or use this file '
                    'with test_mode=True.'
                )
        return records

    def load_data_list(self) -> list[dict]:
        records = self.checked_records()
        looked_at = records if self.test_mode else records[:: len(records) // 100 + 1]
        places = {path: record['where'] for record in looked_at for path in paths_of(record)}
        absent = [path for path in places if not os.path.isfile(path)]
        if absent and (self.test_mode or len(absent) == len(places)):
            raise self.missing(f'{places[absent[0]]}: the image {absent[0]} does not exist')
        for record in records:
            del record['where']
        return records
