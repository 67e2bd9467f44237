"""Checks annotations and their images before a job is queued, for `vlc-mm check-data`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import DATASETS

from vlc_mm.datasets import GroundingDataset, ImageCaptionDataset
from vlc_mm.datasets.annotations.base import AnnotationFile, AnnotationSource
from vlc_mm.datasets.annotations.caption_rows import UNREAD_BOXES
from vlc_mm.datasets.annotations.grounding_rows import names_boxes
from vlc_mm.datasets.annotations.reading import detect_task, expand_pattern
from vlc_mm.datasets.base import FileDataset
from vlc_mm.datasets.photo_sets import PhotoSet, describe_shared_photos
from vlc_mm.datasets.records import RecordDataset
from vlc_mm.errors import InputError
from vlc_mm.files import record_reads
from vlc_mm.training.configs import DATALOADER_KEYS, load_config
from vlc_mm.training.data_search import find_annotation_files, find_class_folders, name_split
from vlc_mm.training.dataset_checks import DataReport, DatasetCheck
from vlc_mm.training.splits import apply_split_settings, iter_dataset_configs
from vlc_mm.training.unknown_texts import find_tokenizer

_Result = tuple[DataReport, PhotoSet]
_LABEL_KEYS = {'questions': ('gt_answer', 'gt_choice'), 'nlvr2': ('gt_label',)}


@dataclass
class _FileOptions:
    """The arguments of `check_data` that apply to a target which is not a config."""

    images: str | None
    format: str | None
    box_format: str | None
    box_units: str | None


class _AnyTaskDataset(RecordDataset):
    """A file of any task but captions and grounding, which may be for training or for a test."""

    def __init__(self, task: str, *args: Any, **kwargs: Any) -> None:
        self.task, self.label_keys = task, _LABEL_KEYS.get(task, ())
        super().__init__(*args, **kwargs)

    def list_unlabelled(self, records: list[dict]) -> list[str]:
        """Excuse a split that has no label at all, as an evaluation server's test set has none."""
        problems = super().list_unlabelled(records)
        if len(problems) < len(records):
            return problems
        self.log_note('no record has an answer, so the file cannot be trained on or scored.')
        return []


def _run_check(check: DatasetCheck, data: Any) -> _Result:
    report, photos = check.report, PhotoSet.from_paths([])
    if isinstance(data, FileDataset):
        data.logs_notes = False
    try:
        if isinstance(data, ImageCaptionDataset):
            photos = check.check_captions(data)
        elif isinstance(data, GroundingDataset):
            photos = check.check_grounding(data)
        elif isinstance(data, RecordDataset):
            photos = check.check_records(data)
        elif isinstance(data, BaseDataset):
            photos = check.check_classes(data)
        else:
            report.problems.append(f'{report.layout} is not a vlc_mm data set, and is unchecked.')
    except InputError as error:
        report.problems.append(str(error))
    if isinstance(data, FileDataset):
        report.notes = list(dict.fromkeys(data.notes + report.notes))
    return report, photos


def _find_unread_boxes(path: Path, check: DatasetCheck) -> str | None:
    """Return where a file that was checked for another task than grounding has boxes."""
    for source in check.sources:
        if UNREAD_BOXES in source.counts:
            return source.counts[UNREAD_BOXES][1]
        is_corpus = source.layout.startswith(('Visual Genome', 'Localized Narratives'))
        if not is_corpus and names_boxes(AnnotationFile(path, source).keys):
            return str(path)
    return None


def _choose_task(path: Path, options: _FileOptions) -> str:
    has_convention = options.box_format or options.box_units
    if has_convention and not options.format:
        return 'grounding'
    source = AnnotationSource(path, options.images or str(path.parent), format=options.format)
    if (task := detect_task(source)) != 'grounding' and has_convention:
        raise InputError(f'{options.format} has no boxes. Drop --box-format and --box-units.')
    return task


def _check_file(path: Path, options: _FileOptions, decode: bool) -> _Result:
    task = _choose_task(path, options)
    settings: dict[str, Any] = dict(format=options.format, split='all', lazy_init=True)
    settings.update(ann_file=str(path), data_prefix=options.images)
    data: FileDataset
    if task == 'captions':
        data = ImageCaptionDataset(exclude_held_out=False, **settings)
    elif task == 'grounding':
        data = GroundingDataset(
            box_format=options.box_format, box_units=options.box_units, **settings
        )
    else:
        data = _AnyTaskDataset(task, **settings)
    data.missing_remedy = 'Give their folder with --images, or skip them with --no-images.'
    check = DatasetCheck(DataReport(str(path), task), decode, searches_images=not options.images)
    result = _run_check(check, data)
    if where := _find_unread_boxes(path, check):
        message = f'{where} has boxes, which were not checked: the file was read for {task}.'
        if options.format:
            check.report.notes.append(message)
        else:
            remedy = 'Give --box-format to check them, or --format to confirm the task.'
            check.report.problems.append(f'{message} {remedy}')
    return result


def _check_dataset(stage: str, config: dict, decode: bool, tokenizer: Any = None) -> _Result:
    source = config.get('ann_file') or config.get('data_root') or ''
    report = DataReport(f'{stage}: {source}', 'unknown', str(config.get('type')))
    try:
        data = DATASETS.build({**config, 'lazy_init': True})
        report.task = getattr(data, 'task', report.task)
        return _run_check(DatasetCheck(report, decode, tokenizer), data)
    except InputError as error:
        report.problems.append(str(error))
    except (TypeError, KeyError, AssertionError) as error:
        report.problems.append(f'{report.source} cannot be built ({error}). Check the config.')
    return report, PhotoSet.from_paths([])


def _note_shared_photos(results: list[tuple[str, _Result]]) -> list[DataReport]:
    """Note the scored photos that are also trained on, given each result's stage or ''."""
    training = [photos for stage, (_, photos) in results if stage.startswith('train')]
    for stage, (report, photos) in results:
        is_scored = stage and not stage.startswith('train')
        if is_scored and (message := describe_shared_photos(training, [photos], stage)):
            report.notes.append(message)
    return [report for _, (report, _) in results]


def _check_config(config: Config, decode: bool) -> list[DataReport]:
    """Check each distinct data set."""
    apply_split_settings(config)
    tokenizer = find_tokenizer(config)
    results: dict[str, tuple[str, _Result]] = {}
    for loader in filter(config.get, DATALOADER_KEYS):
        stage = loader.partition('_')[0]
        for dataset in iter_dataset_configs(config[loader]['dataset']):
            key = repr({name: value for name, value in dataset.items() if name != 'pipeline'})
            if key not in results:
                results[key] = stage, _check_dataset(stage, dataset, decode, tokenizer)
    return _note_shared_photos(list(results.values()))


def _check_files(
    folder: Path, files: list[Path], options: _FileOptions, decode: bool
) -> list[DataReport]:
    """Check a folder's files, except those that another one needs, such as VQA's answers."""
    results, companions = {}, set()
    for file in files:
        with record_reads() as reads:
            results[file] = name_split(file, folder), _check_file(file, options, decode)
        companions |= set(map(os.path.abspath, reads)) - {os.path.abspath(file)}
    kept = [result for file, result in results.items() if os.path.abspath(file) not in companions]
    return _note_shared_photos(kept or list(results.values()))


def _check_folder(folder: Path, options: _FileOptions, decode: bool) -> list[DataReport]:
    """Check the annotation files in a folder, or else the folder as a data set."""
    files, others = find_annotation_files(folder)
    if files:
        reports = _check_files(folder, files, options, decode)
    else:
        reports = [_check_file(folder, options, decode)[0]]
        if not reports[0].samples and (splits := find_class_folders(folder)):
            reports = [_check_dataset(name, config, decode)[0] for name, config in splits.items()]
    if others:
        names = ', '.join(str(file.relative_to(folder)) for file in others[:10])
        reports[-1].notes.append(f'{len(others):,} other file(s) were not checked: {names}.')
    return reports


def check_data(
    target: str,
    images: str | None = None,
    decode: bool = True,
    options: dict | None = None,
    format: str | None = None,
    box_format: str | None = None,
    box_units: str | None = None,
) -> list[DataReport]:
    """Check annotations and their images. Caption indexes stay in the cache, for the job to use.

    Args:
        target: An annotation file, a folder, a glob pattern, or a `.py` config.
        images: The image folder of a target that is not a config. The default is to look nearby.
        decode: Whether to decode every image too.
        options: Overrides for a config, as from `--cfg-options`.
        format: The format of a target that is not a config. The default is to detect it.
        box_format: As for `GroundingDataset`, for a target that is not a config.
        box_units: Likewise. With either, the target is checked for grounding.

    Returns:
        One report for each file of a folder, each distinct data set of a config, or else one.

    Raises:
        InputError: If the target does not exist, or the other arguments do not suit it.
    """
    init_default_scope('mmpretrain')
    if not target.endswith('.py'):
        if not (matches := expand_pattern(target)):
            raise InputError(f'{target} does not exist. Give annotations, a folder or a config.')
        if options:
            raise InputError(f'{target} is not a config. Drop --cfg-options.')
        file_options = _FileOptions(images, format, box_format, box_units)
        path = Path(target)
        if path.is_dir() and not format:
            return _check_folder(path, file_options, decode)
        # Only captions are read from a pattern as one data set.
        is_pattern = matches != [path]
        if is_pattern and _choose_task(matches[0], file_options) != 'captions':
            return [_check_file(match, file_options, decode)[0] for match in matches]
        return [_check_file(path, file_options, decode)[0]]
    if images:
        raise InputError('A config says where its images are. Use --cfg-options data_root=FOLDER.')
    for name, value in dict(format=format, box_format=box_format, box_units=box_units).items():
        if value:
            flag = name.replace('_', '-')
            raise InputError(f'A config has its own settings. Set {name} there; drop --{flag}.')
    return _check_config(load_config(target, options), decode)
