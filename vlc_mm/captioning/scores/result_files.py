"""Reads predicted and reference captions in COCO's JSON formats, for `vlc-mm score-captions`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlc_mm.captioning.vocabulary import Words, split_caption
from vlc_mm.datasets.annotations.fields import expecting
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.errors import InputError


def _normalise_id(image: object) -> str:
    """Return an image id as text, so that 42, 42.0 and "42" name the same image."""
    return str(image).strip().removesuffix('.0')


def _parse_entries(path: Path, content: Any) -> Iterator[tuple[str, str, Words]]:
    """Yield each entry's location for error messages, its image id and its words."""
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
            words = () if text is None else split_caption(text)
        yield where, _normalise_id(image), words


def read_results(predictions: Path, references: Path) -> tuple[list[Words], list[list[Words]], int]:
    """Read two JSON files, and match each predicted caption with its references.

    Args:
        predictions: A list of `{"image_id": ID, "caption": TEXT}`, alone or as "annotations". An
            `image_id` may also be a `file_name` from the "images" of `references`.
        references: The same, with any number of captions for an image.

    Returns:
        The tokenized predictions, the tokenized references of each, and the number of images that
        have references but no prediction.

    Raises:
        InputError: If a record is malformed or empty, or a prediction is for an unknown image or
            for one that already has a prediction.
    """
    content = read_json(references)
    by_image = defaultdict(list)
    for where, image, words in _parse_entries(references, content):
        if not words:
            raise InputError(f'{where}: a reference of image {image} is empty. Remove the record.')
        by_image[image].append(words)
    with expecting(str(references), '"images" with an "id" each'):
        images = content.get('images', ()) if isinstance(content, dict) else ()
        id_by_name = {entry.get('file_name'): _normalise_id(entry['id']) for entry in images}
    captions: dict[str, Words] = {}
    for where, id_or_name, words in _parse_entries(predictions, read_json(predictions)):
        image = id_or_name if id_or_name in by_image else id_by_name.get(id_or_name, id_or_name)
        if image not in by_image:
            raise InputError(
                f'{where}: image {image} has no reference in {references}. Give the references of '
                'the same split, or remove the record.'
            )
        if image in captions:
            raise InputError(f'{where}: image {image} has a caption already. Keep only one.')
        if not words:
            raise InputError(f'{where}: the caption of image {image} is empty. Write one.')
        captions[image] = words
    matched = [by_image[image] for image in captions]
    return list(captions.values()), matched, len(by_image) - len(captions)
