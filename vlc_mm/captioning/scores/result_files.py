"""Predicted captions and their references, in COCO's layouts."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlc_mm.captioning.scores.cider import Words
from vlc_mm.captioning.vocabulary import caption_words
from vlc_mm.datasets.readers.records import expecting
from vlc_mm.datasets.readers.text_files import read_json
from vlc_mm.errors import InputError


def _key(image: object) -> str:
    """42, 42.0 and "42" are one image."""
    return str(image).strip().removesuffix('.0')


def _entries(path: Path, content: Any) -> Iterator[tuple[str, str, Words]]:
    entries = content.get('annotations') if isinstance(content, dict) else content
    if not isinstance(entries, list) or not entries:
        raise InputError(
            f'{path} holds no captions. Give a list of {{"image_id": ID, "caption": TEXT}}, alone '
            'or as "annotations".'
        )
    for index, entry in enumerate(entries):
        where = f'{path}, record {index}'
        with expecting(where, '{"image_id": ID, "caption": TEXT}'):
            image, text = entry['image_id'], entry['caption']
            words = () if text is None else caption_words(text)
        yield where, _key(image), words


def read_results(predictions: Path, references: Path) -> tuple[list[Words], list[list[Words]], int]:
    """Each predicted caption, its references, and the number of images with no prediction."""
    known, captions = defaultdict(list), dict[str, Words]()
    content = read_json(references)
    for where, image, words in _entries(references, content):
        if not words:
            raise InputError(f'{where}: a reference of image {image} is empty. Remove the record.')
        known[image].append(words)
    with expecting(str(references), '"images" with an "id" each'):
        listed = content.get('images', ()) if isinstance(content, dict) else ()
        ids = {entry.get('file_name'): _key(entry['id']) for entry in listed}
    for where, name, words in _entries(predictions, read_json(predictions)):
        image = name if name in known else ids.get(name, name)
        if image not in known:
            raise InputError(
                f'{where}: image {image} has no reference in {references}. Give the references of '
                'the same split, or remove the record.'
            )
        if image in captions:
            raise InputError(f'{where}: image {image} has a caption already. Keep one an image.')
        if not words:
            raise InputError(f'{where}: the caption of image {image} is empty. Write one.')
        captions[image] = words
    return [*captions.values()], [known[image] for image in captions], len(known) - len(captions)
