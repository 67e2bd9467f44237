"""Reads annotations for data sets and `check-data`: picks the format, and checks each record."""

import glob
import inspect
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from vlc_mm.datasets.annotations import fields
from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.boxes import BOX_FORMATS, check_convention, convert_boxes
from vlc_mm.datasets.annotations.image_folders import locate_images
from vlc_mm.datasets.formats import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.errors import InputError
from vlc_mm.text.odd_texts import is_invisible, replace_surrogates

_MAX_PROCESSES = 16


def list_formats(task: str | None = None, name: str | None = None) -> list[AnnotationFormat]:
    """Return the formats to choose among, in the order in which detection tries them.

    Args:
        task: Keep only the formats that serve this task.
        name: Keep only the format of this name.

    Raises:
        InputError: If `name` is not registered, or its format does not serve `task`.
    """
    formats = [format_class(key) for key, format_class in sorted(FORMATS.module_dict.items())]
    suitable = [format for format in formats if task is None or task in format.tasks]
    if name is None:
        return sorted(suitable, key=lambda format: (not format.is_custom, format.priority))
    remedy = f'Choose one of {", ".join(format.name for format in suitable)}'
    if (named := next((format for format in formats if format.name == name), None)) is None:
        raise InputError(f'There is no format {name!r}. {remedy}; or add it with custom_imports.')
    if named not in suitable:
        raise InputError(f'The format {name!r} is for {named.tasks[0]}, not {task}. {remedy}.')
    return [named]


def detect_task(source: AnnotationSource) -> str:
    """Return the task that annotations are for, when no data set says so."""
    file = AnnotationFile(source.path, source)
    for format in list_formats(name=source.format):
        # Captions are the fallback, and telling their formats apart would parse the whole file.
        worth_asking = format.is_custom or format.tasks[0] != 'captions'
        if source.format or (worth_asking and format.identifies_task(file)):
            return format.tasks[0]
    return 'captions'


def detect_custom_formats(source: AnnotationSource) -> list[str]:
    """Return the names of the formats from outside vlc_mm that match the source's first file."""
    files = [AnnotationFile(path, source) for path in expand_pattern(source.path)[:1]]
    return [f.name for f in list_formats() if f.is_custom and any(map(f.matches, files))]


def expand_pattern(pattern: str | Path) -> list[Path]:
    """Return the path itself if it exists, or else what it matches as a glob, in sorted order."""
    if Path(pattern).exists():
        return [Path(pattern)]
    return [Path(match) for match in sorted(glob.glob(str(pattern)))]


def _choose_format(file: AnnotationFile, formats: list[AnnotationFormat]) -> AnnotationFormat:
    """Return the only candidate, or else the first that matches, and note it in the source."""
    for format in formats:
        if len(formats) == 1 or format.matches(file):
            file.source.layout = format.layout or format.name
            # An edit to a user's format must outdate the indexes that it wrote.
            if format.is_custom and (module := inspect.getmodule(format)):
                file.source.watch(getattr(module, '__file__', file.path))
            return format
    suffixes = sorted({suffix for format in formats for suffix in format.suffixes})
    raise InputError(
        f'{file.path} has an unknown suffix. Unpack or export it as one of {", ".join(suffixes)}, '
        'or name its format.'
    )


def check_record(record: Record, task: str) -> Record:
    """Check the fields that `task` uses, normalise them in place, and return the record."""
    where = record.where
    record.image = fields.check_image(record.image, where)
    text = fields.check_text(record.text, where)
    if task == 'captions':
        record.text = text.strip()
    elif task == 'grounding':
        if len(text) > fields.MAX_TEXT_CHARACTERS:
            raise InputError(
                f'{where}: the text has {len(text)} characters, and the limit is '
                f'{fields.MAX_TEXT_CHARACTERS}. Shorten it, or remove the record.'
            )
        if (boxes := record.boxes) is None and record.box is not None:
            boxes = [record.box]
        if boxes is None and not record.phrases:
            raise InputError(f'{where} has no box. Give it one, or [] if the text refers to none.')
        if record.box_format not in BOX_FORMATS:
            check_convention(record.box_format, None)
        record.boxes = None if boxes is None else [fields.parse_box(box, where) for box in boxes]
        record.phrases = [
            (fields.check_span(span, text, where), fields.parse_box(box, where))
            for span, box in record.phrases
        ] or ()
        record.segmentation = fields.check_segmentation(record.segmentation, where)
    return record


def _mend_text(record: Record, source: AnnotationSource) -> Record:
    """Count a text that is invisible or has half an emoji, and replace that half."""
    if (text := record.text).isascii() and text.isprintable():
        return record
    record.text = replace_surrogates(text)
    if record.text != text:
        source.count("text(s) have half an emoji, which is read as '?'", record.where)
        flaw = f'{text[-60:]!r} has half an emoji. Remove or complete it'
    elif is_invisible(text):
        source.count('text(s) have no visible character', record.where)
        flaw = f'{text[:60]!a} has no visible character. Write one, or remove the record'
    else:
        return record
    if source.lists_problems:
        source.odd_texts.append(f'{record.where}: the text {flaw}.')
    return record


def _count_cut_words(record: Record, source: AnnotationSource) -> None:
    """Count the spans that cut an English word, as those in bytes or for an edited text do."""
    for span, _ in record.phrases:
        pairs = (record.text[max(edge - 1, 0) : edge + 1] for edge in span)
        if any(len(pair) == 2 and pair.isascii() and pair.isalpha() for pair in pairs):
            source.count('phrase(s) start or end inside a word; check their spans', record.where)


def _read_file(file: AnnotationFile, format: AnnotationFormat, task: str) -> Iterator[Record]:
    """Yield the checked records. Bad captions and expressions are reported; the rest raise."""
    try:
        for index, record in enumerate(format.read(file)):
            record.where = record.where or f'{file.path}, record {index}'
            try:
                yield _mend_text(check_record(record, task), file.source)
            except InputError as error:
                if task in ('captions', 'grounding'):
                    file.source.report(str(error))
                else:
                    file.source.refuse(error)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A parser that is given the wrong file can raise nearly anything.
        raise InputError(
            f'{file.path} cannot be read as {format.name!r} ({type(error).__name__}: {error}). '
            'Check the file and the format.'
        ) from error


def _read_in_worker(job: tuple) -> tuple[list, AnnotationSource]:
    path, format, task, image_root, lists_problems = job
    source = AnnotationSource(path, image_root, lists_problems=lists_problems)
    return list(_read_file(AnnotationFile(path, source), format, task)), source


def _read_in_parallel(source: AnnotationSource, jobs: list[tuple]) -> Iterator[Record]:
    processes = min(len(jobs), os.cpu_count() or 1, _MAX_PROCESSES)
    with ProcessPoolExecutor(processes, multiprocessing.get_context('fork')) as pool:
        for records, shard in pool.map(_read_in_worker, jobs):
            for problem in shard.problems:
                source.report(problem)
            source.problem_count += shard.problem_count - len(shard.problems)
            for what, (number, first) in shard.counts.items():
                earlier, first = source.counts.get(what, (0, first))
                source.counts[what] = earlier + number, first
            source.odd_texts += shard.odd_texts
            source.shards += shard.shards
            source.damaged_shards += shard.damaged_shards
            yield from records


def stream_records(source: AnnotationSource, task: str = 'captions') -> Iterator[Record]:
    """Yield the checked records of a file, a folder or a pattern, without holding them all.

    Args:
        source: What to read. Unusable captions, expressions and shards are reported to it.
        task: What the records are needed for. Only formats that serve it are considered.

    Raises:
        InputError: If a file cannot be parsed, or a record is unusable that is neither a caption
            nor for grounding.
    """
    formats = list_formats(task, source.format)
    parallel_jobs = []
    for match in map(source.watch, expand_pattern(source.path)):
        shard_lists = (format.find_shards(match) for format in formats if match.is_dir())
        for path in map(source.watch, next(filter(None, shard_lists), [match])):
            file = AnnotationFile(path, source)
            format = _choose_format(file, formats)
            if format.parallel:
                settings = source.image_root, source.lists_problems
                parallel_jobs.append((path.absolute(), format, task, *settings))
            else:
                yield from _read_file(file, format, task)
    if parallel_jobs:
        yield from _read_in_parallel(source, parallel_jobs)


def load_records(source: AnnotationSource, task: str) -> list[Record]:
    """Return all that `stream_records` yields. Each question gets a unique `question_id`.

    Boxes become (x1, y1, x2, y2) in pixels.

    Raises:
        InputError: As `stream_records`; if two questions state the same id; if the boxes are in
            another convention; or, unless `source.lists_problems`, if an expression is unusable.
    """
    records = list(stream_records(source, task))
    if task == 'grounding':
        for record in records:
            _count_cut_words(record, source)
        locate_images(records, source)
        records = convert_boxes(records, source)
        if source.problems and not source.lists_problems:
            others = source.problem_count - 1
            more = f' vlc-mm check-data lists this and {others:,} more.' if others else ''
            raise InputError(min(source.problems, key=fields.order_by_place) + more)
    if task == 'questions':
        question_ids = set()
        for index, record in enumerate(records):
            question_id = record.fields.setdefault('question_id', index)
            if question_id in question_ids:
                problem = f'{record.where}: the question_id {question_id!r} is used twice'
                source.refuse(InputError(f'{problem}. Give each question its own.'))
            question_ids.add(question_id)
    return records
