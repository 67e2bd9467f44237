"""WebDataset shards, as img2dataset writes them."""

import json
import os
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import get_url_and_split, make_captions
from vlc_mm.datasets.images import IMAGE_SUFFIXES, ByteRange
from vlc_mm.files import open_text

_MAX_TEXT_BYTES = 1 << 20


def _collect_members(path: Path, samples: dict[str, dict]) -> None:
    """Fill `samples` by key, in place, so that what precedes any damage is kept."""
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
                length = min(member.size, _MAX_TEXT_BYTES)
                samples[key][suffix.lower()] = os.pread(file.fileno(), length, member.offset_data)
        # tarfile takes a damaged header for the end of the archive.
        if os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
            raise EOFError('it is cut short')


@FORMATS.register_module('tar_shards')
class TarShards(AnnotationFormat):
    """WebDataset shards: tar files of images and captions, as img2dataset writes them.

    Set `ann_file` to one `.tar` file, to a folder of them or to a glob pattern:

    ```python
    dict(type='ImageCaptionDataset', data_root='data', ann_file='cc3m')
    ```

    Each sample is an image such as `KEY.jpg`, with its caption in `KEY.txt`. An optional `KEY.json`
    may give a `url` and a `split`, and a `caption` if there is no text file.

    Images are read in place, so the shards must not be compressed. Any sample can be read directly
    by its offset, so training can shuffle across all the shards and resume at the exact sample
    where it stopped.

    If a shard is damaged, training uses the samples before the damage and logs a warning. The
    dataset's `max_bad_records` limits the fraction of damaged shards.
    """

    suffixes = ('.tar',)
    layout = 'tar shards'
    parallel = True

    def find_shards(self, folder: Path) -> list[Path]:
        """Return the folder's tar files."""
        return sorted(folder.glob('[!.]*.tar'))

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each sample, with the position of its image in the shard."""
        path, source = file.path, file.source
        source.shards += 1
        samples: dict[str, dict] = defaultdict(dict)
        try:
            _collect_members(path, samples)
        except (OSError, EOFError, tarfile.TarError) as error:
            source.report_damage(path, error, 'Copy it again, as a tar with no compression')
        for key, sample in samples.items():
            where = f'{path}, sample {key}'
            if 'stored' not in sample:
                source.report(f'{where} has no image. Add it, or remove the sample.')
                continue
            metadata = {}
            with suppress(ValueError, TypeError):
                metadata = dict(json.loads(sample.get('.json', '{}')))
            text = open_text(sample.get('.txt', b''), 'replace').read() or metadata.get('caption')
            name, extras = f'{path}/{sample["name"]}', get_url_and_split(metadata)
            yield from make_captions(name, text, where, stored=sample['stored'], **extras)
