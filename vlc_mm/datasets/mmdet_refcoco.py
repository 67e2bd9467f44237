"""MMDetection's `RefCocoDataset` as a source of referring expressions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mmpretrain.registry import DATASETS
from pycocotools import mask as coco_mask

from vlc_mm.datasets.grounding import GroundingDataset
from vlc_mm.datasets.readers import Expression
from vlc_mm.datasets.readers.coco import stated_size
from vlc_mm.datasets.readers.records import (
    Box,
    checked_box,
    checked_segmentation,
    checked_text,
    expecting,
)
from vlc_mm.errors import InputError

_LAYOUT = "mmdet.RefCocoDataset's records, each with a mask for every text"


def _box_around(mask: list | dict | None, where: str) -> Box:
    if mask is None:
        raise InputError(
            f'{where}: the object has no mask to take a box from. Give it one, or read the file '
            'with GroundingDataset, which takes the annotated boxes.'
        )
    if isinstance(mask, list):
        points = np.concatenate(mask).reshape(-1, 2)
        return checked_box([*points.min(axis=0), *points.max(axis=0)], where, corners=True)
    if isinstance(mask['counts'], list):
        mask = coco_mask.frPyObjects(mask, *mask['size'])
    return checked_box(coco_mask.toBbox(mask), where)


@DATASETS.register_module()
class MMDetGrounding(GroundingDataset):
    """One sample for each text of a photo, with the box that encloses the text's mask.

    Args:
        dataset: The config of a `mmdet.RefCocoDataset`. Its own pipeline is not run.
    """

    def __init__(self, dataset: dict, **kwargs: Any) -> None:
        self.source = dict(dataset)
        super().__init__(**kwargs)

    def expected_layout(self) -> str:
        given = {key: self.source.get(key) for key in ('data_root', 'data_prefix', 'split_file')}
        return f"RefCOCO's official layout, at {given}"

    def named_expressions(self) -> Iterator[tuple[str, Expression]]:
        try:
            source = DATASETS.build(self.source)
        except (OSError, LookupError, ValueError) as error:
            raise self.missing(f'{self.source["type"]} cannot be read ({error})') from error
        with expecting(self.source['type'], _LAYOUT):
            sizes = {image['id']: stated_size(image) for image in source.instances['images']}
        for photo in map(source.get_data_info, range(len(source))):
            size = sizes[photo['img_id']]
            for text, instance in zip(photo['text'], photo['instances'], strict=True):
                where = f'{source.split_file}, image {photo["img_id"]}, {text!r}'
                mask = checked_segmentation(instance['mask'], where)
                text, box = checked_text(text, where), _box_around(mask, where)
                yield source.split, Expression(where, photo['img_path'], text, box, [], size, mask)
