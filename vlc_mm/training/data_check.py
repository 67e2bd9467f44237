"""Looks over annotations and their images before a job is queued."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.registry import init_default_scope
from mmpretrain.registry import DATASETS
from tqdm import tqdm

from vlc_mm.datasets import (
    GroundingDataset,
    ImageCaptionDataset,
    LoadPhoto,
    NLVRDataset,
    VQADataset,
    WinogroundDataset,
)
from vlc_mm.datasets.grounding import box_inside
from vlc_mm.datasets.images import image_path, upright_size
from vlc_mm.datasets.readers import Expression, read_expressions, recognise_task
from vlc_mm.datasets.readers.captions import matching_files
from vlc_mm.datasets.readers.refs import read_refs
from vlc_mm.datasets.records import RecordDataset, paths_of
from vlc_mm.errors import InputError
from vlc_mm.training.configs import LOADERS, load_config

_IMAGES_AT_ONCE = 1024
_READERS: dict[str, type[RecordDataset]] = {
    kind.task: kind for kind in (NLVRDataset, VQADataset, WinogroundDataset)
}


@dataclass
class DataReport:
    """`samples` counts image-text pairs. `notes` say what training would leave out or cut."""

    source: str
    task: str
    layout: str = ''
    samples: int = 0
    images: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _decoding_problem(record: dict) -> str | None:
    try:
        LoadPhoto()(dict(record))
    except InputError as error:
        return str(error)
    return None


def _decode_all(records: Iterable[dict], total: int) -> Iterator[str]:
    remaining = iter(tqdm(records, 'Decoding', total, leave=False, disable=None))
    with ThreadPoolExecutor() as pool:
        while chunk := list(islice(remaining, _IMAGES_AT_ONCE)):
            yield from filter(None, pool.map(_decoding_problem, chunk))


def _guess_image_root(file: Path, names: list[str]) -> str:
    """The file's folder, or else a folder near it that holds one of the first images."""
    near = [file.parent, file.absolute().parent.parent]
    near += [Path(e.path) for folder in near for e in islice(os.scandir(folder), 100) if e.is_dir()]
    holding = (f for f in near if any(os.path.isfile(image_path(str(f), n)) for n in names))
    return str(next(holding, file.parent))


def _check_captions(
    data: ImageCaptionDataset, report: DataReport, decode: bool, guess: bool
) -> None:
    index = data.index = data.open_index()
    facts = index.facts
    report.layout, report.problems = facts['layout'], list(facts['problems'])
    if unlisted := facts['problem_count'] - len(report.problems):
        report.problems.append(f'{data.ann_file}: {unlisted} more records are unusable.')
    report.notes = data.notes
    data.note_losses()
    data.select_rows()
    report.samples = len(data)
    _, firsts = np.unique(index.column('photo')[data.rows], return_index=True)
    report.images = len(firsts)
    if decode:
        if guess:
            names = [index[row].image for row in range(min(len(index), 50))]
            data.data_prefix['img_path'] = _guess_image_root(Path(data.ann_file), names)
        data.require_images()
        records = (data.get_data_info(int(first)) for first in np.sort(firsts))
        report.problems += _decode_all(records, report.images)


def _require_some(paths: list[str]) -> None:
    if not any(map(os.path.isfile, paths)):
        raise InputError(
            f'No image exists, from {paths[0]} on. Give --images FOLDER or, for a config, '
            'data_root; or check the annotations alone with --no-images.'
        )


def _check_records(data: RecordDataset, report: DataReport, decode: bool) -> None:
    records = data.checked_records()
    paths = [*{path: None for record in records for path in paths_of(record)}]
    report.task, report.samples, report.images = data.task, len(records), len(paths)
    if decode:
        _require_some(paths)
        report.problems += _decode_all((dict(img_path=path) for path in paths), len(paths))


def _box_problem(expression: Expression, size: tuple[int, int]) -> str | None:
    try:
        for box in filter(None, [expression.box, *(box for _, box in expression.phrases)]):
            box_inside(box, size, expression)
    except InputError as error:
        return str(error)
    return None


def _check_expressions(
    expressions: list[Expression], root: str, report: DataReport, decode: bool
) -> None:
    paths = [image_path(root, e.image) for e in expressions]
    sizes = {path: e.size for path, e in zip(paths, expressions, strict=True)}
    report.samples, report.images = len(expressions), len(sizes)
    if not expressions:
        raise InputError(f'{report.source} gives no expressions. Check the file and the split.')
    if decode:
        _require_some(paths)
        records = [
            dict(img_path=path, **(dict(height=size[0], width=size[1]) if size else {}))
            for path, size in sizes.items()
        ]
        report.problems += _decode_all(records, len(records))
        for path in [path for path, size in sizes.items() if size is None]:
            try:
                sizes[path] = upright_size(path)
            except InputError:
                continue  # Already listed.
    checks = zip(expressions, map(sizes.get, paths), strict=True)
    report.problems += filter(None, (_box_problem(e, size) for e, size in checks if size))


def _check_file(path: Path, images: str | None, decode: bool) -> DataReport:
    report = DataReport(str(path), recognise_task(path))
    try:
        if reader := _READERS.get(report.task):
            place = {'data_prefix': os.path.abspath(images)} if images else {}
            report.layout = reader.__name__
            _check_records(
                reader(str(path), test_mode=True, lazy_init=True, **place), report, decode
            )
        elif report.task == 'grounding':
            report.layout = {'.p': 'refs', '.pth': 'TransVG', '.json': 'MDETR'}.get(
                path.suffix.lower(), 'JSON Lines'
            )
            parts = (
                read_refs(path).values() if report.layout == 'refs' else [read_expressions(path)]
            )
            expressions = [expression for part in parts for expression in part]
            root = images or _guess_image_root(path, [e.image for e in expressions[:50]])
            _check_expressions(expressions, root, report, decode)
        else:
            options: dict[str, Any] = dict(split='all', exclude_held_out=False, lazy_init=True)
            data = ImageCaptionDataset(str(path), data_prefix=images, **options)
            _check_captions(data, report, decode, guess=images is None and path.is_file())
    except InputError as error:
        report.problems.append(str(error))
    return report


def _leaves(dataset: dict) -> Iterator[dict]:
    inner = dataset.get('datasets') or dataset.get('dataset')
    if inner is None:
        yield dataset
    for each in [inner] if isinstance(inner, dict) else inner or ():
        yield from _leaves(each)


def _check_configured(stage: str, settings: dict, decode: bool) -> DataReport:
    source = settings.get('ann_file') or settings.get('data_root') or ''
    report = DataReport(f'{stage}: {source}', 'unknown', str(settings.get('type')))
    try:
        data = DATASETS.build({**settings, 'lazy_init': True})
        if isinstance(data, ImageCaptionDataset):
            report.task = 'captions'
            _check_captions(data, report, decode, guess=False)
        elif isinstance(data, GroundingDataset):
            report.task = 'grounding'
            data.require_files()
            expressions = [expression for _, expression in data.named_expressions()]
            _check_expressions(expressions, data.image_root, report, decode)
        elif isinstance(data, RecordDataset):
            _check_records(data, report, decode)
        else:
            report.problems.append(f'{report.layout} is not a vlc_mm data set, and is unchecked.')
    except InputError as error:
        report.problems.append(str(error))
    except (TypeError, KeyError) as error:
        report.problems.append(f'{report.source} cannot be built ({error}). Check the config.')
    return report


def check_data(
    target: str, images: str | None = None, decode: bool = True, options: dict | None = None
) -> list[DataReport]:
    """A report on a file, folder or pattern, or one on each distinct data set of a config.

    Caption indexes are left in the cache, where a job finds them.
    """
    init_default_scope('mmpretrain')
    if not target.endswith('.py'):
        if not matching_files(target):
            raise InputError(f'{target} does not exist. Give annotations, a folder or a config.')
        if options:
            raise InputError(f'{target} is not a config. Drop --cfg-options.')
        return [_check_file(Path(target), images, decode)]
    if images:
        raise InputError('A config says where its images are. Use --cfg-options data_root=FOLDER.')
    config, reports = load_config(target, options), {}
    for loader in filter(config.get, LOADERS):
        for settings in _leaves(config[loader]['dataset']):
            key = repr({name: value for name, value in settings.items() if name != 'pipeline'})
            if key not in reports:
                reports[key] = _check_configured(loader.partition('_')[0], settings, decode)
    return list(reports.values())
