"""MMDetection's `RefCocoDataset` as a source of referring expressions."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from mmpretrain.registry import DATASETS
from pycocotools import mask as coco_mask

from vlc_mm.datasets.annotations.base import Record
from vlc_mm.datasets.annotations.coco import get_image_size
from vlc_mm.datasets.annotations.fields import Box, check_segmentation, expecting, parse_box
from vlc_mm.datasets.annotations.reading import check_record
from vlc_mm.datasets.grounding import GroundingDataset
from vlc_mm.errors import InputError

_LAYOUT = "mmdet.RefCocoDataset's records, each with a mask for every text"


def _compute_box(mask: list | dict | None, where: str) -> Box:
    """Return the (x1, y1, x2, y2) box around COCO polygons or a run-length encoding."""
    if mask is None:
        raise InputError(
            f'{where}: the object has no mask to take a box from. Give it one, or read the file '
            'with GroundingDataset, which takes the annotated boxes.'
        )
    if isinstance(mask, list):
        points = np.concatenate(mask).reshape(-1, 2)
        return parse_box([*points.min(axis=0), *points.max(axis=0)], where)
    if isinstance(mask['counts'], list):
        mask = coco_mask.frPyObjects(mask, *mask['size'])
    x, y, width, height = parse_box(coco_mask.toBbox(mask), where)
    return x, y, x + width, y + height


@DATASETS.register_module()
class MMDetGrounding(GroundingDataset):
    """A wrapper that turns MMDetection's `RefCocoDataset` into grounding samples.

    Each text of each image becomes one sample, whose box encloses the text's mask. Unlike
    `RefCOCOGrounding`, this wrapper uses the raw sentences instead of the normalized ones. It also
    does not remove training images that are in a validation or test split of another RefCOCO
    variant. MMDetection loads `split_file` with unrestricted `pickle`, which can run arbitrary
    code, so use only files that you trust.

    Args:
        dataset: The config of a `mmdet.RefCocoDataset`. Its own pipeline is not run. Set its
            `text_mode='original'` to get every text.
        **kwargs: The other arguments of `GroundingDataset`, such as `pipeline` and `test_mode`.
    """

    unused_arguments: ClassVar = {
        **dict.fromkeys(('ann_file', 'split', 'val_ratio'), 'Configure its dataset'),
        **dict.fromkeys(('box_format', 'box_units'), 'Its boxes come from masks'),
        **dict.fromkeys(('negatives', 'min_area', 'label_map', 'merge_rows'), 'Remove it'),
    }

    def __init__(self, dataset: dict, **kwargs: Any) -> None:
        if kwargs.get('format'):
            raise InputError('MMDetGrounding leaves reading to its dataset. Remove format.')
        self.source = dict(dataset)
        super().__init__(**kwargs)

    def expected_layout(self) -> str:
        """Describe the paths that the wrapped data set was given."""
        paths = {key: self.source.get(key) for key in ('data_root', 'data_prefix', 'split_file')}
        return f"RefCOCO's official layout, at {paths}"

    def read_expressions(self) -> Iterator[Record]:
        """Build the wrapped data set, and yield an expression for each text of each photo."""
        try:
            source = DATASETS.build(self.source)
        except (OSError, LookupError, ValueError) as error:
            raise self.missing(f'{self.source["type"]} cannot be read ({error})') from error
        with expecting(self.source['type'], _LAYOUT):
            sizes = {image['id']: get_image_size(image) for image in source.instances['images']}
        for photo in map(source.get_data_info, range(len(source))):
            size = sizes[photo['img_id']]
            for text, instance in zip(photo['text'], photo['instances'], strict=True):
                where = f'{source.split_file}, image {photo["img_id"]}, {text!r}'
                mask = check_segmentation(instance['mask'], where)
                record = Record(photo['img_path'], text, where, source.split, size=size)
                record.box, record.segmentation = _compute_box(mask, where), mask
                yield check_record(record, self.task)
