"""Visual Genome's region descriptions and questions, and GQA, which asks about the same photos."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from vlc_mm.datasets.readers.records import Caption, expecting
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.errors import InputError


def _image_namer(source: AnnotationSource) -> Callable[[object], str]:
    """The official archives make two folders, which many users merge into one."""
    two_folders = source.watch(os.path.join(source.image_root, 'VG_100K')).is_dir()

    def name(image_id: object) -> str:
        info = source.known_images.get(str(image_id))
        return f'{info.folder}/{image_id}.jpg' if info and two_folders else f'{image_id}.jpg'

    return name


def read_visual_genome(source: AnnotationSource, path: Path, content: list) -> Iterator[Caption]:
    regions = 'regions' in content[0]
    source.layout = f'Visual Genome {"regions" if regions else "questions"}'
    source.find_genome_table(path)
    if source.image_info is None:
        raise InputError(
            f'{path} needs image_data.json, which says which photos are also in COCO. '
            'Put it in the same folder, or set image_info.'
        )
    name = _image_namer(source)
    for index, entry in enumerate(content):
        where = f'{path}, entry {index}'
        with expecting(where, 'an "id" with "regions" or "qas", as in Visual Genome'):
            if regions:
                texts = [region['phrase'].strip() for region in entry['regions']]
            else:
                texts = [f'{qa["question"]} {qa["answer"]}' for qa in entry['qas']]
            # Many phrases repeat, a few are empty, and some photos have none.
            if texts := [*filter(None, dict.fromkeys(texts))]:
                image_id = entry['id'] if 'id' in entry else entry['image_id']
                yield from source.pairs(where, name(image_id), texts)


def read_gqa(source: AnnotationSource, path: Path, content: dict) -> Iterator[Caption]:
    source.layout = 'GQA'
    source.find_genome_table(path)
    name = _image_namer(source)
    for key, entry in content.items():
        where = f'{path}, question {key}'
        with expecting(where, 'an "imageId", a "question" and an "answer", as in GQA'):
            text = f'{entry["question"]} {entry["answer"]}'
            yield from source.pairs(where, name(entry['imageId']), text)
