"""The structure that COCO's JSON files share: `images`, and `annotations` that point to them."""

from pathlib import Path

from vlc_mm.datasets.annotations.fields import expecting
from vlc_mm.errors import InputError

_LAYOUT = 'a JSON object with "images" (each with an "id") and "annotations", as in COCO'


def join_coco(path: Path, content: dict) -> list[tuple[str, dict, dict]]:
    """Return `(where, annotation, image entry)` for each annotation of the parsed file."""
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


def get_image_size(image: dict) -> tuple[int, int] | None:
    """Return the (height, width) that an image entry states, if it does."""
    return (int(image['height']), int(image['width'])) if 'height' in image else None
