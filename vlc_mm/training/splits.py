"""Gives the top-level settings such as `ann_file` and `val_ratio` their meaning, and reports leaks.

The settings move into the data sets, so a run's dump means the same to every tool.
"""

import os
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import DATASETS

from vlc_mm.config_tree import nested_dicts
from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.grounding import GroundingDataset
from vlc_mm.datasets.photo_sets import PhotoSet, describe_shared_photos
from vlc_mm.datasets.splits import TEST_OR_VAL, check_val_ratio
from vlc_mm.engine.wrappers import iter_leaf_datasets
from vlc_mm.errors import InputError
from vlc_mm.training.inheritance import list_inherited_names, read_config

_SETTINGS = ('ann_file', 'val_ratio')
# These say how a grounding file is read, and may be given once for all the data sets.
GROUNDING_SETTINGS = ('box_format', 'box_units', 'merge_rows', 'label_map')
_SPLITS = {'train_dataloader': None, 'val_dataloader': 'val', 'test_dataloader': TEST_OR_VAL}
# One file is read in one way, so the other data sets take these from the training set.
_READING_KEYS = ('data_root', 'data_prefix', 'format', 'image_info', 'image_name')
_INHERITED = '<inherited>'


def iter_dataset_configs(dataset: dict) -> Iterator[dict]:
    """Yield the configs of the data sets inside wrappers such as `ConcatDataset`.

    A data set with a pipeline of its own counts as one, even if it reads from another.
    """
    inner = dataset.get('datasets') or dataset.get('dataset')
    if inner is None or 'pipeline' in dataset:
        yield dataset
        return
    for child in [inner] if isinstance(inner, dict) else inner:
        yield from iter_dataset_configs(child)


def _list_datasets(config: Config | dict) -> list[tuple[str, dict]]:
    """Return the config of each data set, with the key of its loader."""
    loaders = {key: config.get(key) for key in _SPLITS}
    return [
        (key, dataset)
        for key, loader in loaders.items()
        if isinstance(loader, dict) and isinstance(loader.get('dataset'), dict)
        for dataset in iter_dataset_configs(loader['dataset'])
    ]


def _get_files(config: Config) -> dict[str, Any]:
    """Return the `ann_file` of each loader's data set, or None."""
    return {key: dataset.get('ann_file') for key, dataset in _list_datasets(config)}


def _find_file_dataset(dataset: dict) -> type[FileDataset] | None:
    """Return the class that a data set's config names, if it is a `FileDataset`."""
    cls = dataset.get('type')
    if isinstance(cls, str):
        cls = DATASETS.module_dict.get(cls.rpartition('.')[2])
    return cls if isinstance(cls, type) and issubclass(cls, FileDataset) else None


def _mark_inherited_files(inherited: dict, settings: dict) -> bool:
    """In the bases of the first file with a setting, mark the data sets' files as replaceable."""
    is_first = any(name in settings and name not in inherited for name in _SETTINGS)
    for _, dataset in _list_datasets(inherited) if is_first else ():
        dataset['ann_file'] = _INHERITED
    return is_first


def _trace_settings(config: Config) -> tuple[list[str], set[str]]:
    """Read the config's files again, to learn who set what.

    Returns:
        Which of `_SETTINGS` are meant as settings, and are not variables that a file reads or that
        a dump has kept. And the loaders whose own `ann_file` was set along with them, or later.
    """
    names = [name for name in _SETTINGS if name in config]
    if not os.path.isfile(config.filename or ''):
        return names, set()
    plain, files = read_config(config.filename, lambda *_: False, set())
    unread = {name for file in files if file.has_bases for name in file.list_unread_variables()}
    in_files = unread.intersection(names) - list_inherited_names(config)
    names = [n for n in names if n in in_files or n not in plain or plain[n] != config[n]]
    before, after = _get_files(plain), _get_files(config)
    chosen = {key for key in after if after[key] != before.get(key)}
    if in_files:
        marked, _ = read_config(config.filename, _mark_inherited_files, set(_SPLITS))
        chosen.update(key for key, file in _get_files(marked).items() if file != _INHERITED)
    return names, {key for key in chosen if after.get(key)}


def _warn_of_idle_variable(config: Config, name: str) -> None:
    """Warn of a variable with a setting's name, unless a data set or a metric shows its value."""
    sections = [config.get(key) for key in (*_SPLITS, 'val_evaluator', 'test_evaluator')]
    values = (str(value) for part in nested_dicts(sections) for value in part.values())
    if config[name] is not None and not any(str(config[name]) in value for value in values):
        warnings.warn(
            f'{name} = {config[name]!r} in {config.filename} is only a variable, because a file '
            f'reads it or has no _base_. To apply it, give it as --cfg-options {name}=VALUE.',
            stacklevel=1,
        )


def _get_divisible_datasets(config: Config, setting: str) -> dict[str, dict]:
    """Return each loader's one data set, or raise an `InputError` if `setting` cannot apply."""
    datasets: dict[str, dict] = {}
    for key, dataset in _list_datasets(config):
        cls = _find_file_dataset(dataset)
        if key in datasets or cls is None or 'ann_file' in cls.unused_arguments:
            found = 'several data sets' if key in datasets else dataset.get('type')
            raise InputError(
                f'{setting} needs data sets that read one file, and {key} of {config.filename} has '
                f'{found}. Start from a config for your own data, such as vlc_siglip_grounding.py.'
            )
        datasets[key] = dataset
    return datasets


def _divide_one_file(config: Config, settings: dict[str, Any], chosen: set[str]) -> None:
    """Point the data sets at one file's splits. Only the test set may have `chosen` another."""
    datasets = _get_divisible_datasets(config, next(iter(settings)))
    first = next(iter(datasets.values()), {})
    file = settings.get('ann_file') or first.get('ann_file')
    if isinstance(file, os.PathLike):
        file = os.fspath(file)
    if not isinstance(file, str) or not file:
        raise InputError(f'ann_file is {file!r}. Give the name of one annotation file.')
    old_files = _get_files(config)
    for key, dataset in datasets.items():
        if dataset.get('train_file'):
            dataset['train_file'] = file
        is_test = key == 'test_dataloader'
        if key in chosen and old_files[key] != file:
            if is_test:
                continue
            raise InputError(
                f'{" and ".join(settings)} would take {key} from {file}, and its ann_file is set '
                f'to {old_files[key]}. Use one file for both, or give each data set its own.'
            )
        has_own_file = list(old_files.values()).count(old_files[key]) == 1 and dataset is not first
        if is_test and has_own_file and not settings.get('ann_file'):
            continue  # `val_ratio` alone makes a validation set, and spares a real test set.
        shared = (*_READING_KEYS, *GROUNDING_SETTINGS)
        dataset.update({name: first[name] for name in shared if name in first})
        dataset.update(settings, ann_file=file)
        dataset.pop('hold_out', None)  # VQAv2's own way of making a validation set.
        if _SPLITS[key] and dataset.get('split') is None:
            dataset['split'] = _SPLITS[key]


def _release_other_test_file(config: Config) -> None:
    """Score the whole of a file that replaces the test set in the dump of a one-file run."""
    files, test = _get_files(config), dict(_list_datasets(config)).get('test_dataloader', {})
    training_file = files.get('train_dataloader', test.get('ann_file'))
    if test.get('split') == TEST_OR_VAL and test.get('ann_file') != training_file:
        test.pop('val_ratio', None)


def _apply_grounding_settings(config: Config, options: Collection[str]) -> None:
    """Move `GROUNDING_SETTINGS` into the grounding data sets, unless they are only variables."""
    datasets = [dataset for _, dataset in _list_datasets(config)]
    readers = [d for d in datasets if issubclass(_find_file_dataset(d) or object, GroundingDataset)]
    for name in GROUNDING_SETTINGS:
        if name in options and not readers:
            raise InputError(f'{name} is for grounding data, and {config.filename} reads none.')
        is_variable = name not in options and any(d.get(name) == config.get(name) for d in readers)
        if name in config and readers and not is_variable:
            value = config.pop(name)
            for dataset in readers:
                dataset[name] = value


def apply_split_settings(config: Config, options: Collection[str] = ()) -> None:
    """Move the top-level `ann_file`, `val_ratio` and `GROUNDING_SETTINGS` into the data sets.

    Training takes the file's training rows, validation its `val` split or the photos that
    `val_ratio` holds out, and the test its `test` split or else the validation set. Without
    `ann_file`, the file is the training set's. A second call changes nothing.

    Args:
        config: A config from `load_config`.
        options: The dotted keys of its `--cfg-options`, if they are known.

    Raises:
        InputError: If the settings do not fit the data sets.
    """
    _apply_grounding_settings(config, options)
    if present := [name for name in _SETTINGS if name in config]:
        names, chosen = _trace_settings(config)
        names = [name for name in present if name in names or name in options]
        chosen.update(key for key in _SPLITS if f'{key}.dataset.ann_file' in options)
        for name in set(present) - set(names):
            _warn_of_idle_variable(config, name)
        settings = {name: config.pop(name) for name in names}
        check_val_ratio(settings.get('val_ratio'))
        if any(value is not None for value in settings.values()):
            _divide_one_file(config, settings, chosen)
        elif 'val_ratio' in settings:
            for _, dataset in _list_datasets(config):
                dataset.pop('val_ratio', None)
    _release_other_test_file(config)


class SharedPhotosHook(Hook):
    """Warns of the photos that training and validation share, before the first update."""

    priority = 'HIGHEST'  # Before the caches are filled, which can take long.

    def before_train(self, runner: Runner) -> None:
        """Compare the two data sets, on rank 0."""
        if runner.val_loop is None or not is_main_process():
            return
        training, validation = (
            [PhotoSet.from_dataset(dataset) for dataset in iter_leaf_datasets(loader.dataset)]
            for loader in (runner.train_dataloader, runner.val_dataloader)
        )
        if message := describe_shared_photos(training, validation, 'val'):
            runner.logger.warning(message)
