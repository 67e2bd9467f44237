"""WebDataset shards as img2dataset writes them: `KEY.jpg`, `KEY.txt` and `KEY.json`."""

import json
import multiprocessing
import os
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from vlc_mm.datasets.images import ByteRange
from vlc_mm.datasets.readers.records import IMAGE_SUFFIXES, Caption
from vlc_mm.datasets.readers.source import AnnotationSource

_MOST_PROCESSES = 16
_MOST_TEXT_BYTES = 1 << 20


def _read_members(path: Path, samples: dict[str, dict]) -> None:
    size = path.stat().st_size
    with path.open('rb') as file, tarfile.open(fileobj=file, mode='r:') as archive:
        for member in archive:
            key, suffix = os.path.splitext(member.name)
            if not member.isfile() or os.path.basename(key).startswith('.'):
                continue
            if member.offset_data + member.size > size:
                raise EOFError('it is cut short')
            if suffix.lower() in IMAGE_SUFFIXES:
                stored = ByteRange(str(path), member.offset_data, member.size)
                samples[key].update(name=member.name, stored=stored)
            elif suffix.lower() in ('.txt', '.json'):
                length = min(member.size, _MOST_TEXT_BYTES)
                samples[key][suffix.lower()] = os.pread(file.fileno(), length, member.offset_data)
        # tarfile takes a damaged header for the end of the archive.
        if os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
            raise EOFError('it is cut short')


def _read_shard(path: Path) -> tuple[list[Caption], AnnotationSource]:
    source = AnnotationSource(path)
    captions: list[Caption] = []
    samples: dict[str, dict] = defaultdict(dict)
    try:
        _read_members(path, samples)
    except (OSError, EOFError, tarfile.TarError) as error:
        source.report_damage(path, error, 'Copy it again, as a tar with no compression')
    for key, sample in samples.items():
        where, facts = f'{path}, sample {key}', {}
        if 'stored' not in sample:
            source.report(f'{where} has no image. Add it, or remove the sample.')
            continue
        with suppress(ValueError, TypeError):
            facts = dict(json.loads(sample.get('.json', '{}')))
        text = sample.get('.txt', b'').decode('utf-8-sig', 'replace') or facts.get('caption')
        name, url = f'{path}/{sample["name"]}', str(facts.get('url') or '')
        captions += source.pairs(where, name, text, url=url, stored=sample['stored'])
    return captions, source


def read_tar_shards(source: AnnotationSource, paths: list[Path]) -> Iterator[Caption]:
    source.layout = 'tar shards'
    processes = min(len(paths), os.cpu_count() or 1, _MOST_PROCESSES)
    with ProcessPoolExecutor(processes, multiprocessing.get_context('fork')) as pool:
        for captions, shard in pool.map(_read_shard, [path.absolute() for path in paths]):
            for problem in shard.problems:
                source.report(problem)
            source.problem_count += shard.problem_count - len(shard.problems)
            source.shards += 1
            source.damaged_shards += shard.damaged_shards
            yield from captions
