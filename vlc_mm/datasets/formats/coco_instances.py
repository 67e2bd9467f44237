"""COCO's detection files, as COCO and LVIS publish them and as labelling tools export them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vlc_mm.datasets.annotations import fields
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.categories import Instance, is_crowd, make_records, name_category
from vlc_mm.datasets.annotations.coco import get_image_size, index_images, join_coco
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.datasets.formats.mdetr import read_mdetr
from vlc_mm.errors import InputError

_LAYOUT = (
    'COCO\'s layout: "images", "categories" with an "id" and a "name", and "annotations" with a '
    '"category_id" and a "bbox"'
)
_BACKGROUNDS = ('background', '__background__', '_background_')


def _drop_mask(entry: dict) -> dict:
    """Polygons are most of COCO's file, and would take gigabytes once parsed."""
    entry.pop('segmentation', None)
    return entry


def _name_categories(file: AnnotationFile, content: dict) -> dict[str, str]:
    """Return the text of each category by its id, without those that stand for no object."""
    used = {str(annotation.get('category_id')) for annotation in content['annotations']}
    # Roboflow lists the project's name as a category, and as the parent of the real ones.
    parents = {category.get('supercategory') for category in content['categories']}
    names: dict[str, str] = {}
    for category in content['categories']:
        label, name = str(category['id']), category.get('name')
        is_parent = name in parents and category.get('supercategory') != name
        if label not in used and (is_parent or name in _BACKGROUNDS):
            file.source.note(f'the category {name!r} is a placeholder, and is left out.', False)
            continue
        text = name_category(file.source, str(file.path), label, name)
        if names.setdefault(label, text) != text:
            raise InputError(f'{file.path}: two categories have the id {label}. Give each its own.')
    return names


def _read_box(annotation: dict, where: str) -> fields.Box:
    """Return an annotation's box. CVAT stores a turned one as it was before turning."""
    x, y, width, height = box = fields.parse_box(annotation['bbox'], where)
    attributes = annotation.get('attributes')
    if not isinstance(attributes, dict) or not attributes.get('rotation'):
        return box
    angle = math.radians(float(attributes['rotation']))
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    wide, high = width * cos + height * sin, width * sin + height * cos
    return x + (width - wide) / 2, y + (height - high) / 2, wide, high


def _get_file_name(image: dict) -> Any:
    if 'file_name' not in image and 'coco_url' in image:  # LVIS takes from both of COCO's folders.
        return '/'.join(image['coco_url'].split('/')[-2:])
    return image['file_name']


def _read_instances(file: AnnotationFile, content: dict, names: dict[str, str]) -> dict[Any, list]:
    """Return the objects of each photo by its file name, which merged files list several times."""
    has_objects = not all(map(is_crowd, content['annotations']))
    if content['annotations'] and not has_objects:
        file.source.note('all annotations are crowds, as CVAT marks masks; they count as objects.')
    instances: dict[Any, list] = {}
    for where, annotation, image in join_coco(file.path, content, file.source.refuse):
        with file.source.reporting(where, _LAYOUT):
            if (name := names.get(str(annotation['category_id']))) is None:
                raise InputError(
                    f'{where}: its category_id {annotation["category_id"]!r} is not among '
                    '"categories". Add the category, or remove the annotation.'
                )
            crowd = has_objects and is_crowd(annotation)
            mask = fields.check_segmentation(annotation.get('segmentation'), where)
            instance = Instance(name, _read_box(annotation, where), crowd, mask)
            instances.setdefault(_get_file_name(image), []).append(instance)
    return instances


@FORMATS.register_module('coco_instances')
class CocoInstances(AnnotationFormat):
    """Detection files in COCO's format, in which each category's name becomes a text to ground.

    COCO and LVIS publish such files. CVAT, Label Studio, Roboflow and `vlc-mm ground --coco`
    export them.

    ```json
    {
      "images": [{"id": 1, "file_name": "1.jpg", "width": 320, "height": 240}],
      "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}],
      "annotations": [{"image_id": 1, "category_id": 1, "bbox": [12, 40, 180, 150]}]
    }
    ```

    ```python
    dict(type='GroundingDataset', data_root='my_data', ann_file='instances.json')
    ```

    A `bbox` is `[x, y, width, height]` in pixels. Set `data_prefix` to the image folder, or leave
    it out to search the usual folders near the file. An image entry may have a `split`.

    Each category in an image becomes one sample, whose targets are all the objects of that
    category. Underscores in a name become spaces. Names that differ only in case, Unicode form or
    a final period count as one category.

    Categories that are absent from an image become negatives, which are samples with no box. The
    file must therefore label every object of its categories. An image without annotations counts
    as containing no objects. `GroundingDataset` has the arguments `negatives`, `min_area` and
    `label_map` for detection files.

    These cases get special treatment:

    - A region marked `iscrowd` or `ignore` goes to `crowd_bboxes`, and is not a target. Training
      skips a category that has only crowds in an image. If every annotation in the file is a
      crowd, as in CVAT's export of masks, they all count as ordinary objects.
    - A `segmentation` is loaded only with `test_mode`. A sample gets the union of its objects'
      masks.
    - A box of zero width or height is left out, and a box that extends beyond its image is
      clipped. The log counts both.
    - Two placeholder categories are left out if no annotation uses them: `background`, and the
      supercategory that Roboflow adds with the project's name.
    - A rotated box from CVAT is replaced by the axis-aligned box that encloses it.
    - In LVIS, only an image's `neg_category_ids` are negatives. An image without a `file_name`
      takes its path from its `coco_url`, so `data_root` must contain `train2017/` and `val2017/`.
    - A `score` is ignored, so an annotation is a target however low its score is.

    Every process loads the whole file. A generated file as large as COCO's training set (450 MB,
    860,000 annotations with polygons) loads for training in 73 s on one CPU core, and the process
    peaks at 2.0 GB.
    """

    tasks = ('grounding',)
    priority = 48
    layout = 'COCO instances'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a JSON object with categories and no texts."""
        has_categories = bool(file.keys & {'categories', 'category_id', 'supercategory'})
        has_texts = bool(file.keys & {'caption', 'sentences', 'question'})
        is_object = file.suffix == '.json' and file.head.startswith('{')
        return has_categories and not has_texts and is_object

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each category in each photo."""
        content = read_json(file.path, None if file.source.reads_masks else _drop_mask)
        images = index_images(file.path, content)
        if 'caption' in next(iter(images.values()), ()):  # Detection sees only a file's two ends.
            yield from read_mdetr(file, content)
            return
        file.source.mends_boxes = True
        with fields.expecting(str(file.path), _LAYOUT):
            names = _name_categories(file, content)
            instances = _read_instances(file, content, names)
            photos = {_get_file_name(image): image for image in images.values()}
        del content
        everything = tuple(sorted(set(names.values())))
        for file_name, image in photos.items():
            where, objects = f'{file.path}, image {image["id"]}', instances.pop(file_name, [])
            with file.source.reporting(where, _LAYOUT):
                photo = Record(file_name, '', where, fields.get_split(image), box_format='xywh')
                photo.size, photo.categories = get_image_size(image), everything
                if 'neg_category_ids' in image:  # LVIS looks for only some categories in a photo.
                    absent = {names[str(label)] for label in image['neg_category_ids']}
                    categories = sorted(absent.union(instance.name for instance in objects))
                    photo = replace(photo, categories=tuple(categories))
                yield from make_records(photo, objects)
