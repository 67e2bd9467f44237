"""Checks annotations and their images before a job is queued, for `vlc-mm check-data`."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmpretrain.registry import DATASETS
from tqdm import tqdm

from vlc_mm.datasets import GroundingDataset, ImageCaptionDataset, LoadPhoto
from vlc_mm.datasets.annotations.base import AnnotationSource, Record
from vlc_mm.datasets.annotations.reading import detect_task, expand_pattern, load_records
from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.grounding import clip_box
from vlc_mm.datasets.images import image_path, read_upright_size
from vlc_mm.datasets.photo_sets import PhotoSet, describe_shared_photos
from vlc_mm.datasets.records import RecordDataset, get_image_paths
from vlc_mm.datasets.splits import SplitSelector
from vlc_mm.errors import InputError
from vlc_mm.training.configs import DATALOADER_KEYS, load_config
from vlc_mm.training.splits import apply_split_settings, iter_dataset_configs

_DECODE_CHUNK_SIZE = 1024


@dataclass
class DataReport:
    """What `check_data` found in one data set.

    Attributes:
        source: The file, or the config's stage and file.
        task: What it was checked for, such as 'captions' or 'grounding'.
        layout: The format that was read, or the type of the data set.
        samples: The number of usable records.
        images: The number of distinct images.
        problems: A message for each record or image that cannot be used.
        notes: How the data is divided, what training would leave out or cut, and which photos
            are both trained on and scored.
    """

    source: str
    task: str
    layout: str = ''
    samples: int = 0
    images: int = 0
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _try_decoding(sample: dict) -> str | None:
    """Return the reason why a sample's image cannot be loaded, if there is one."""
    try:
        LoadPhoto()(sample)
    except InputError as error:
        return str(error)
    return None


def _find_decoding_problems(samples: Iterable[dict], total: int) -> Iterator[str]:
    remaining = iter(tqdm(samples, 'Decoding', total, leave=False, disable=None))
    with ThreadPoolExecutor() as pool:
        while chunk := list(islice(remaining, _DECODE_CHUNK_SIZE)):
            yield from filter(None, pool.map(_try_decoding, chunk))


def _guess_image_root(file: Path, names: list[str]) -> str:
    """Return the first folder near `file` that holds one of the images, or else its own."""
    parents = [file.parent, file.absolute().parent.parent]
    children = [p for parent in parents for p in islice(parent.iterdir(), 100) if p.is_dir()]
    for folder in map(str, parents + children):
        if any(os.path.isfile(image_path(folder, name)) for name in names):
            return folder
    return str(file.parent)


def _check_captions(
    data: ImageCaptionDataset, report: DataReport, decode: bool, guess_root: bool
) -> None:
    index = data.index = data.open_index()
    report.layout = index.metadata['layout']
    report.problems = list(index.metadata['problems'])
    if unlisted := index.metadata['problem_count'] - len(report.problems):
        report.problems.append(f'{data.ann_file}: {unlisted} more records are unusable.')
    report.notes = data.notes
    data.report_omissions()
    data.select_rows()
    _, first_samples = np.unique(index.column('photo')[data.rows], return_index=True)
    report.samples, report.images = len(data), len(first_samples)
    if decode:
        if guess_root:
            names = [index[row].image for row in range(min(len(index), 50))]
            data.data_prefix['img_path'] = _guess_image_root(Path(data.ann_file), names)
        data.require_images()
        samples = (data.get_data_info(int(first)) for first in np.sort(first_samples))
        report.problems += _find_decoding_problems(samples, report.images)


def _check_images(sizes: dict[str, Any], report: DataReport, decode: bool) -> None:
    """Count and decode images. `sizes` maps each path to its annotated (height, width), or None."""
    report.images = len(sizes)
    if not decode:
        return
    if not any(map(os.path.isfile, sizes)):
        raise InputError(
            f'No image exists, from {next(iter(sizes))} on. Give --images FOLDER or, for a config, '
            'data_root; or check the annotations alone with --no-images.'
        )
    samples = (
        dict(img_path=path, height=size[0], width=size[1]) if size else dict(img_path=path)
        for path, size in sizes.items()
    )
    report.problems += _find_decoding_problems(samples, len(sizes))


def _check_records(records: list[Record], root: str, report: DataReport, decode: bool) -> None:
    """Check the records' images, and that any boxes lie inside them."""
    if not records:
        raise InputError(f'{report.source} holds no records. Check the file and the split.')
    report.samples = len(records)
    sizes = {image_path(root, image): record.size for record in records for image in record.images}
    _check_images(sizes, report, decode)
    for record in records:
        boxes = list(filter(None, [record.box, *(box for _, box in record.phrases)]))
        path = image_path(root, record.image)
        if boxes and decode and sizes[path] is None:
            with suppress(InputError):  # An unreadable image is listed already.
                sizes[path] = read_upright_size(path)
        if size := sizes[path]:
            try:
                for box in boxes:
                    clip_box(box, size, record)
            except InputError as error:
                report.problems.append(str(error))


def _check_file(path: Path, images: str | None, decode: bool, format: str | None) -> DataReport:
    source = AnnotationSource(path, images or str(path.parent), format=format)
    report = DataReport(str(path), detect_task(source))
    try:
        if report.task == 'captions':
            options: dict[str, Any] = dict(split='all', exclude_held_out=False, lazy_init=True)
            data = ImageCaptionDataset(str(path), data_prefix=images, format=format, **options)
            _check_captions(data, report, decode, guess_root=images is None and path.is_file())
        else:
            records = load_records(source, report.task)
            root = images or _guess_image_root(path, [record.image for record in records[:50]])
            everything = SplitSelector('all', val_ratio=None, test_mode=False)
            report.notes = [note for note, _ in everything.select_records(records, '', [])[1]]
            _check_records(records, root, report, decode)
    except InputError as error:
        report.problems.append(str(error))
    report.layout = report.layout or source.layout
    return report


def _gather_photos(samples: list[list[str]], indices: int | list[int] | None) -> PhotoSet:
    """Return the photos of the samples, each a list of paths, that a data set's `indices` keep."""
    if isinstance(indices, int):
        samples = samples[:indices] if indices >= 0 else samples[indices:]
    elif indices is not None:
        samples = [samples[index] for index in indices if -len(samples) <= index < len(samples)]
    return PhotoSet.from_paths(path for paths in samples for path in paths)


def _check_dataset(stage: str, config: dict, decode: bool) -> tuple[DataReport, PhotoSet]:
    photos = PhotoSet.from_paths([])
    source = config.get('ann_file') or config.get('data_root') or ''
    report = DataReport(f'{stage}: {source}', 'unknown', str(config.get('type')))
    try:
        data = DATASETS.build({**config, 'lazy_init': True})
        report.task = getattr(data, 'task', report.task)
        report.notes = data.notes if isinstance(data, FileDataset) else []
        if isinstance(data, ImageCaptionDataset):
            _check_captions(data, report, decode, guess_root=False)
            photos = PhotoSet.from_captions(data)
        elif isinstance(data, GroundingDataset):
            data.require_files()
            records = list(data.read_expressions())
            paths = [[image_path(data.image_root, record.image)] for record in records]
            photos = _gather_photos(paths, config.get('indices'))
            _check_records(records, data.image_root, report, decode)
        elif isinstance(data, RecordDataset):
            paths = list(map(get_image_paths, data.checked_records()))
            photos, report.samples = _gather_photos(paths, config.get('indices')), len(paths)
            _check_images(dict.fromkeys(chain.from_iterable(paths)), report, decode)
        else:
            report.problems.append(f'{report.layout} is not a vlc_mm data set, and is unchecked.')
    except InputError as error:
        report.problems.append(str(error))
    except (TypeError, KeyError) as error:
        report.problems.append(f'{report.source} cannot be built ({error}). Check the config.')
    return report, photos


def _check_config(config: Config, decode: bool) -> list[DataReport]:
    """Check each distinct data set, and note the scored photos that are also trained on."""
    apply_split_settings(config)
    reports: dict[str, DataReport] = {}
    training: list[PhotoSet] = []
    for loader in filter(config.get, DATALOADER_KEYS):
        stage = loader.partition('_')[0]
        for dataset in iter_dataset_configs(config[loader]['dataset']):
            key = repr({name: value for name, value in dataset.items() if name != 'pipeline'})
            if key in reports:
                continue
            reports[key], photos = _check_dataset(stage, dataset, decode)
            if stage == 'train':
                training.append(photos)
            elif message := describe_shared_photos(training, [photos], stage):
                reports[key].notes.append(message)
    return list(reports.values())


def check_data(
    target: str,
    images: str | None = None,
    decode: bool = True,
    options: dict | None = None,
    format: str | None = None,
) -> list[DataReport]:
    """Check annotations and their images. Caption indexes stay in the cache, for the job to use.

    Args:
        target: An annotation file, a folder, a glob pattern, or a `.py` config.
        images: The image folder of a target that is not a config. The default is to look nearby.
        decode: Whether to decode every image too.
        options: Overrides for a config, as from `--cfg-options`.
        format: The format of a target that is not a config. The default is to detect it.

    Returns:
        One report, or for a config one for each distinct data set.

    Raises:
        InputError: If the target does not exist, or the other arguments do not suit it.
    """
    init_default_scope('mmpretrain')
    if not target.endswith('.py'):
        if not expand_pattern(target):
            raise InputError(f'{target} does not exist. Give annotations, a folder or a config.')
        if options:
            raise InputError(f'{target} is not a config. Drop --cfg-options.')
        return [_check_file(Path(target), images, decode, format)]
    if images:
        raise InputError('A config says where its images are. Use --cfg-options data_root=FOLDER.')
    if format:
        raise InputError("A config names its data sets' formats. Set format there; drop --format.")
    return _check_config(load_config(target, options), decode)
