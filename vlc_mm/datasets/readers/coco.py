"""The frame that COCO's JSON files share."""

from pathlib import Path

from vlc_mm.datasets.readers.records import expecting
from vlc_mm.datasets.readers.text_files import read_json
from vlc_mm.errors import InputError

_LAYOUT = 'a JSON object with "images" (each with an "id") and "annotations", as in COCO'


def read_coco(path: Path) -> list[tuple[str, dict, dict]]:
    return join_coco(path, read_json(path))


def join_coco(path: Path, content: dict) -> list[tuple[str, dict, dict]]:
    """Each annotation: where it stands, the annotation, and its image's entry."""
    joined = []
    with expecting(str(path), _LAYOUT):
        images = {image['id']: image for image in content['images']}
        for index, annotation in enumerate(content['annotations']):
            where = f'{path}, annotation {annotation.get("id", index)}'
            if annotation.get('image_id') not in images:
                raise InputError(
                    f'{where}: its image_id {annotation.get("image_id")!r} is not among "images". '
                    'Add the image, or remove the annotation.'
                )
            joined.append((where, annotation, images[annotation['image_id']]))
    return joined


def stated_size(image: dict) -> tuple[int, int] | None:
    return (int(image['height']), int(image['width'])) if 'height' in image else None
