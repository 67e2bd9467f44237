"""Captions with the domain of their image: nocaps' file, or a manifest."""

from dataclasses import replace
from pathlib import Path

from vlc_mm.datasets.images import image_path
from vlc_mm.datasets.readers.manifests import Row, read_manifest
from vlc_mm.datasets.readers.records import checked_image, checked_text, expecting
from vlc_mm.datasets.readers.text_files import outer_json_keys, read_json
from vlc_mm.errors import InputError

_LAYOUT = "nocaps_val_4500_captions.json's `images` and `annotations`"


def _coco_style(path: Path, root: str) -> list[Row]:
    content, rows = read_json(path), []
    with expecting(str(path), _LAYOUT):
        images = {image['id']: image for image in content['images']}
        annotations = list(content['annotations'])
    for index, annotation in enumerate(annotations):
        with expecting(where := f'{path}, annotation {index}', _LAYOUT):
            image = images[annotation['image_id']]
            file = image_path(root, checked_image(image['file_name'], where))
            rows.append(Row(where, (file,), checked_text(annotation['caption'], where), image))
    if not rows:
        raise InputError(f'{path} holds no captions. Give nocaps_val_4500_captions.json.')
    return rows


def read_captions_by_domain(path: Path, root: str | Path | None) -> list[Row]:
    """Each row's `fields` hold its `domain`, which is 'all' where the file names none."""
    if path.suffix.lower() == '.json' and {'images', 'image_id'} & outer_json_keys(path):
        rows = _coco_style(path, str(path.parent if root is None else root))
    else:
        rows = read_manifest(path, root)
    domains = (str(row.fields.get('domain') or '').strip() or 'all' for row in rows)
    return [replace(row, fields={'domain': d}) for row, d in zip(rows, domains, strict=True)]
