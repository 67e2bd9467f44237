"""Chooses a data set's rows from a file that holds several splits, or that `val_ratio` divides.

It works on arrays with an entry for each row, so the caption index and lists of records share it.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vlc_mm.datasets.annotations.base import Record
from vlc_mm.datasets.annotations.fields import TRAINING_SPLITS
from vlc_mm.datasets.identity import compute_portable_key
from vlc_mm.errors import InputError

# The test set of a one-file config: the file's test splits if it has any, and else validation's.
TEST_OR_VAL = 'test_or_val'
_SPELLINGS = {
    **dict.fromkeys(('', 'nan'), ''),  # A table's export writes a gap as NaN.
    **dict.fromkeys(('train', 'training'), 'train'),
    **dict.fromkeys(('val', 'valid', 'validate', 'validation'), 'val'),
    **dict.fromkeys(('test', 'testing'), 'test'),
    'restval': 'restval',
}
_FOR_TRAINING = ('', *TRAINING_SPLITS)
_MAX_LISTED_SPLITS = 10


def standardise_split(name: str) -> str:
    """Return 'train', 'val' or 'test' for a usual spelling of one, and other names as they are."""
    return _SPELLINGS.get(name.strip().lower(), name.strip())


def check_val_ratio(ratio: object) -> None:
    """Raise an `InputError` unless `ratio` is None or a fraction."""
    if ratio is not None and not (isinstance(ratio, float) and 0 < ratio < 1):
        raise InputError(f'val_ratio is {ratio!r}. Give a fraction between 0 and 1, such as 0.2.')


def _is_test(name: str) -> bool:
    return name.lower().startswith('test')


def _map_spellings(names: Sequence[str]) -> dict[str, str]:
    """Map each of a file's split names, in lower case, to the one name that its split goes by."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(name.lower(), standardise_split(name))
    if 'dev' in spellings and 'val' not in spellings.values():
        spellings['dev'] = 'val'
    return spellings


@dataclass
class Division:
    """Which split each row of a file belongs to.

    Attributes:
        source: The file, for messages.
        names: The splits' standard names. The name of rows that have no split is ''.
        codes: For each row, an index into `names`.
        spellings: The standard name of each name in the file, which is given in lower case.
        notes: Messages for the user, each with its logging level.
    """

    source: str
    names: list[str]
    codes: np.ndarray
    spellings: dict[str, str]
    notes: list[tuple[str, int]] = field(default_factory=list)

    @classmethod
    def read(cls, source: str, names: Sequence[str], codes: np.ndarray) -> 'Division':
        """Make the division that a file states, merging the spellings of each split."""
        spellings = _map_spellings(names)
        standard = {name: code for code, name in enumerate(dict.fromkeys(spellings.values()))}
        merged = np.array([standard[spellings[name.lower()]] for name in names], dtype=np.int32)
        return cls(source, list(standard), merged[codes], spellings)

    def mask(self, names: Sequence[str]) -> np.ndarray:
        """Return a boolean mask of the rows in the named splits."""
        return np.array([name in names for name in self.names], dtype=bool)[self.codes]

    def assign(self, rows: np.ndarray, name: str) -> None:
        """Move the rows of a boolean mask to a split, and forget the splits that become empty."""
        names = list(dict.fromkeys([*self.names, name]))
        self.codes[rows] = names.index(name)
        is_used = np.bincount(self.codes, minlength=len(names)) > 0
        self.names = [name for name, used in zip(names, is_used, strict=True) if used]
        self.codes = (np.cumsum(is_used, dtype=np.int32) - 1)[self.codes]

    def describe(self, photos: np.ndarray) -> str:
        """List the splits with their sizes, given the keys `(rows, K)` of each row's photos."""
        parts = []
        names = sorted(self.names, key=lambda name: (name not in _FOR_TRAINING, name != 'val'))
        for name in names[:_MAX_LISTED_SPLITS]:
            keys = np.sort(photos[self.mask([name])], axis=None)
            num_photos = 1 + np.count_nonzero(keys[1:] != keys[:-1])
            size = f'{len(keys) // photos.shape[1]:,} annotation(s) on {num_photos:,} photo(s)'
            parts.append(f'{name or "no split"} has {size}')
        return '; '.join(parts) + ('; ...' if len(self.names) > len(parts) else '')


class SplitSelector:
    """Applies a data set's `split`, `val_ratio` and `test_mode`; `FileDataset` describes them."""

    def __init__(
        self, split: str | Sequence[str] | None, val_ratio: float | None, test_mode: bool
    ) -> None:
        check_val_ratio(val_ratio)
        names = split if isinstance(split, list | tuple) else [split]
        self.requested = [str(name) for name in names if name not in (None, '')]
        self.val_ratio = val_ratio
        self.test_mode = test_mode
        self.was_applied = False

    def _hold_out(self, division: Division, photos: np.ndarray, ratio: float) -> None:
        """Move the fraction `ratio` of the training photos to 'val', lowest hashes first."""
        training = division.mask(_FOR_TRAINING)
        keys = np.unique(photos[training, 0])
        if len(keys) < 2:
            raise InputError(
                f'val_ratio needs two or more training photos to divide, and {division.source} '
                f'has {len(keys)}. Add photos, or check its split column.'
            )
        count = min(max(round(ratio * len(keys)), 1), len(keys) - 1)
        held_out = training & (photos[:, 0] < keys[count])
        division.assign(held_out, 'val')
        division.assign(division.mask(['']), 'train')
        if photos.shape[1] > 1:  # A training pair may share a photo with a held-out pair.
            shares_photo = np.isin(photos, photos[held_out]).any(axis=1)
            division.assign(training & ~held_out & shares_photo, 'unused')
        if not division.mask(_FOR_TRAINING).any():
            raise InputError(
                f'Every training pair of {division.source} shares a photo with a held-out pair. '
                'Lower val_ratio, or give the rows a "split".'
            )

    def _choose_default(self, names: list[str]) -> list[str]:
        if not self.test_mode:
            return [name for name in names if name in _FOR_TRAINING] or ['train']
        # A file that has no rows to train on, or one split alone, was given to be scored whole.
        is_whole = len(names) == 1 or not {'val', *_FOR_TRAINING} & set(names)
        return names if is_whole else ['val']

    def _choose_names(self, division: Division) -> list[str]:
        """Return the standard names of the splits to take, all of which exist."""
        names, spellings = division.names, division.spellings
        if 'all' in self.requested:
            return names
        if self.requested == [TEST_OR_VAL]:
            wanted = list(filter(_is_test, names)) or self._choose_default(names)
            if set(wanted) & set(_FOR_TRAINING):
                message = 'there is no test or val split, so the whole file is scored.'
                division.notes.append((message, logging.WARNING))
        else:
            wanted = [spellings.get(n.lower(), standardise_split(n)) for n in self.requested]
            wanted = wanted or self._choose_default(names)
        if absent := [name for name in wanted if name not in names]:
            remedy = _advise(names, absent)
            raise InputError(f'{division.source} has no split {absent[0]!r}. {remedy}')
        return wanted

    def select(self, division: Division, read_photos: Callable[[], np.ndarray]) -> np.ndarray:
        """Hold out photos if `val_ratio` asks, and return a boolean mask of the rows to take.

        Args:
            division: The file's splits. It is updated, and gets notes on what was done.
            read_photos: Returns the portable keys `(rows, K)` of each row's K photos. It is only
                called if the file is divided.

        Raises:
            InputError: If a split is absent, or the photos are too few to divide.
        """
        self.was_applied = True
        if not division.names:  # The data set explains an empty file.
            return np.zeros(0, dtype=bool)
        stated, photos, remark = division.names, None, ''
        if self.val_ratio and 'val' in stated:
            message = f'val_ratio={self.val_ratio} has no effect, because there is a val split.'
            division.notes.append((message, logging.WARNING))
        elif self.val_ratio and (not self.test_mode or set(stated) & set(_FOR_TRAINING)):
            photos = read_photos()
            remark = f' The val photos were held out by val_ratio={self.val_ratio}.'
            self._hold_out(division, photos, self.val_ratio)
        wanted = self._choose_names(division)
        if len(division.names) > 1:
            sizes = division.describe(read_photos() if photos is None else photos)
            taken = ', '.join(name or 'no split' for name in wanted[:_MAX_LISTED_SPLITS])
            message = f'using the split(s) {taken}.{remark} In the whole file, {sizes}.'
            division.notes.append((message, logging.INFO))
        unknown = [n for n in stated if n not in ('val', *_FOR_TRAINING) and not _is_test(n)]
        if unknown and not self.requested and not self.test_mode:
            message = (
                f'the split(s) {unknown[:_MAX_LISTED_SPLITS]} are not train, val or test, and are '
                'left out. Correct their names, or list the splits to train on in split.'
            )
            division.notes.append((message, logging.WARNING))
        return division.mask(wanted)

    def select_records(
        self, records: Sequence[Record], source: str, folders: Sequence[str]
    ) -> tuple[list[Record], list[tuple[str, int]]]:
        """Return the records to take, each with its split's standard name, and the notes.

        Args:
            records: All of a file's records.
            source: The file, for messages.
            folders: As for `compute_portable_key`.
        """

        def read_photos() -> np.ndarray:
            keys = [[compute_portable_key(name, folders) for name in r.images] for r in records]
            width = max(map(len, keys))
            return np.array([(row * width)[:width] for row in keys], dtype=np.uint64)

        names: dict[str, int] = {}
        codes = [names.setdefault(str(record.split or ''), len(names)) for record in records]
        division = Division.read(source, list(names), np.array(codes, dtype=np.int32))
        selected = []
        for row in np.flatnonzero(self.select(division, read_photos)).tolist():
            record, split = records[row], division.names[division.codes[row]]
            selected.append(record if record.split == split else replace(record, split=split))
        return selected, division.notes


def _advise(names: list[str], absent: list[str]) -> str:
    """Say what to do about the `absent` splits of a file that has the splits `names`."""
    named = sorted(filter(None, names))[:_MAX_LISTED_SPLITS]
    remedy = f'set split to one of {[*named, "all"]}' if named else "remove the data set's split"
    if 'val' in absent:
        others = f'; or {remedy}' if len(named) > 1 else ''
        return (
            'Set val_ratio=0.2 to hold out a fifth of the photos, or give some rows a "split" of '
            f'"val"{others}.'
        )
    return f'{remedy[0].upper()}{remedy[1:]}.'
