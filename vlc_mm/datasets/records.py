"""The base class of datasets whose annotations fit in memory as a list of dicts."""

import os
from collections.abc import Iterable

from vlc_mm.datasets.annotations.base import Record
from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.images import image_path
from vlc_mm.errors import InputError


def get_image_paths(record: dict) -> list[str]:
    """Return a record's `img_path` as a list, whether it has one image or several."""
    paths = record['img_path']
    return [paths] if isinstance(paths, str) else paths


class RecordDataset(FileDataset):
    """A base class for datasets that check their labels and images before a run starts.

    In a subclass, set `task` to read any format that is registered for that task. Or override
    `read_records` to parse a file yourself.

    Attributes:
        label_keys: A training record must have at least one of these keys.
        text_key: The key of a sample's text.
    """

    label_keys: tuple[str, ...] = ()
    text_key = 'text'

    def to_dict(self, record: Record) -> dict:
        """Convert a `Record` to a sample dict, as yielded by `read_records`."""
        paths = [image_path(self.image_root, image) for image in record.images]
        values = {'img_path': paths if len(paths) > 1 else paths[0], self.text_key: record.text}
        return dict(values, where=record.where, **record.fields)

    def read_records(self) -> Iterable[dict]:
        """Yield the pipeline's input for each sample.

        Each dict has an `img_path`, which may be a list, and a `where` that names its file and
        line for error messages.
        """
        return map(self.to_dict, self.select_split(self.read_annotations(self.ann_file)))

    def checked_records(self) -> list[dict]:
        """Return the records from `read_records` as a list.

        It is an error if there are no records, or if a training record has no label.
        """
        self.require_files()
        records = list(self.read_records())
        selector = self.split_selector
        if (selector.requested or selector.val_ratio) and not selector.was_applied:
            raise InputError(
                f'{type(self).__name__} reads its records itself, so split and val_ratio would '
                'have no effect. Give each data set its own file, or register a format.'
            )
        if not records:
            source = self.ann_file or self.data_root
            raise InputError(f'{source} holds no records. Check that it is the right file.')
        if self.checked_sources is None and (problems := self.list_unlabelled(records)):
            raise InputError(problems[0])
        return records

    def list_unlabelled(self, records: list[dict]) -> list[str]:
        """Return a message for each training record that has no label."""
        if self.test_mode or not self.label_keys:
            return []
        problem = 'has no answer to train on. Give it one, or use this file with test_mode=True.'
        return [f'{r["where"]} {problem}' for r in records if r.keys().isdisjoint(self.label_keys)]

    def load_data_list(self) -> list[dict]:
        """Return the records, after checking that their images exist.

        With `test_mode`, any missing image is an error. For training, up to 100 evenly spaced
        records are checked, and it is an error only if all their images are missing.
        """
        records = self.checked_records()
        sampled = records if self.test_mode else records[:: len(records) // 100 + 1]
        origins = {path: record['where'] for record in sampled for path in get_image_paths(record)}
        absent = [path for path in origins if not os.path.isfile(path)]
        if absent and (self.test_mode or len(absent) == len(origins)):
            raise self.missing(f'{origins[absent[0]]}: the image {absent[0]} does not exist')
        for record in records:
            del record['where']
        return records
