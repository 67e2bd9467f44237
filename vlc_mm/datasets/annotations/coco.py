"""The structure that COCO's JSON files share: `images`, and `annotations` that point to them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pycocotools import mask as coco_mask

from vlc_mm.datasets.annotations.fields import expecting
from vlc_mm.datasets.annotations.text_files import raise_fault
from vlc_mm.errors import InputError

_LAYOUT = 'a JSON object with "images" (each with an "id") and "annotations", as in COCO'


def index_images(path: Path, content: dict) -> dict[object, dict]:
    """Return the image entries of the parsed file by id. An entry may repeat, but not differ."""
    images: dict[object, dict] = {}
    with expecting(str(path), _LAYOUT):
        for image in content['images']:
            other = images.setdefault(image['id'], image)
            if any(other.get(key) != image.get(key) for key in ('file_name', 'caption')):
                raise InputError(
                    f'{path}: two entries of "images" have the id {image["id"]!r}. Give each its '
                    "own, and correct their annotations' image_id."
                )
    return images


def join_coco(
    path: Path, content: dict, on_fault: Callable[[InputError], None] = raise_fault
) -> list[tuple[str, dict, dict]]:
    """Return `(where, annotation, image entry)` for each annotation of the parsed file.

    `on_fault` is given the error about each annotation that has no image.
    """
    joined = []
    images = index_images(path, content)
    with expecting(str(path), _LAYOUT):
        for index, annotation in enumerate(content['annotations']):
            where = f'{path}, annotation {annotation.get("id", index)}'
            if (image_id := annotation.get('image_id')) in images:
                joined.append((where, annotation, images[image_id]))
            else:
                problem = f'{where}: its image_id {image_id!r} is not among "images"'
                on_fault(InputError(f'{problem}. Add the image, or remove the annotation.'))
    return joined


def get_image_size(image: dict) -> tuple[int, int] | None:
    """Return the (height, width) that an image entry states, if it does.

    Label Studio writes null for a photo that it could not open.
    """
    if not image.get('height'):
        return None
    height, width = image['height'], image['width']
    with suppress(TypeError, ValueError, OverflowError):
        if not re.search(r'(?<!\d)\d\.\d{3}\b', f'{height} {width}'):  # 1.600 is for 1600.
            return round(float(height)), round(float(width))
    raise ValueError(f"the image's width and height are {width!r} and {height!r}, not pixels")


def unite_masks(masks: Sequence[list | dict | None]) -> list | dict | None:
    """Return the union of several objects' COCO masks, or None unless each has one."""
    if len(masks) == 1:
        return masks[0]
    if not masks or not all(masks):
        return None
    polygons = [polygon for mask in masks if isinstance(mask, list) for polygon in mask]
    encoded = [mask for mask in masks if isinstance(mask, dict)]
    if not encoded:
        return polygons
    size = encoded[0]['size']
    if any(mask['size'] != size for mask in encoded):
        raise ValueError("the objects' masks differ in size")
    parts = [
        coco_mask.frPyObjects(m, *size) if isinstance(m['counts'], list) else m for m in encoded
    ]
    union = coco_mask.merge(parts + (coco_mask.frPyObjects(polygons, *size) if polygons else []))
    return {'size': list(size), 'counts': union['counts'].decode()}
