"""MDETR's grounding files, which MMDetection also uses."""

from collections.abc import Iterator
from typing import Any

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.coco import get_image_size, index_images, join_coco, unite_masks
from vlc_mm.datasets.annotations.fields import check_segmentation, get_spans, get_split, parse_box
from vlc_mm.errors import InputError

_LAYOUT = (
    'MDETR\'s layout: a "caption" in each image, a "bbox" in each annotation; or, for a detection '
    'file, "categories"'
)


def _set_targets(record: Record, group: list[tuple[str, dict]]) -> None:
    """Give a record the boxes and the masks of annotations that are for its whole text."""
    # gRefCOCO gives a text with no target one annotation, of the category -1.
    objects = [(w, a) for w, a in group if not a.get('empty') and a.get('category_id') != -1]
    record.boxes = [parse_box(annotation['bbox'], where) for where, annotation in objects]
    masks = [check_segmentation(a.get('segmentation'), where) for where, a in objects]
    record.segmentation = unite_masks(masks)


def _set_phrases(record: Record, group: list[tuple[str, dict]], file: AnnotationFile) -> None:
    """Give a record the phrases in its annotations' `tokens_positive`."""
    spans = [get_spans(annotation, where) for where, annotation in group]
    if not any(spans):
        raise InputError(
            f'{record.where}: no box of the caption {record.text!r} has a span in '
            '"tokens_positive". Give each [[start, end]], the characters of its phrase.'
        )
    phrases: list[Any] = []
    for (where, annotation), own_spans in zip(group, spans, strict=True):
        phrases += [(span, parse_box(annotation['bbox'], where)) for span in own_spans]
        if not own_spans:
            file.source.count('box(es) belong to no phrase, and are left out', where)
    record.phrases = phrases


def read_mdetr(file: AnnotationFile, content: dict) -> Iterator[Record]:
    """Yield a record for each caption of the parsed file."""
    source = file.source
    source.layout = Mdetr.layout
    images = index_images(file.path, content)
    groups: dict[object, list[tuple[str, dict]]] = {}
    for where, annotation, image in join_coco(file.path, content, source.refuse):
        groups.setdefault(image['id'], []).append((where, annotation))
    for image_id in images:
        if image_id not in groups:
            where = f'{file.path}, image {image_id}'
            source.count('caption(s) have no annotation, and are left out', where)
    for image_id, group in groups.items():
        image, (where, first) = images[image_id], group[0]
        with source.reporting(where, _LAYOUT):
            record = Record(image['file_name'], image['caption'], where, box_format='xywh')
            record.split = get_split(first) or get_split(image)
            record.size = get_image_size(image)
            is_grefcoco = image.get('dataset_name') == 'grefcoco' or 'empty' in first
            is_flickr = 'tokens_positive_eval' in image or 'phrase_ids' in first
            source.mends_boxes |= is_flickr
            if is_grefcoco or (len(group) == 1 and not is_flickr):
                _set_targets(record, group)
            else:
                _set_phrases(record, group, file)
            yield record


@FORMATS.register_module('mdetr')
class Mdetr(AnnotationFormat):
    """MDETR's JSON files for RefCOCO, gRefCOCO and Flickr30k Entities.

    ```python
    dict(
        type='GroundingDataset',
        data_root='data/coco',
        ann_file='mdetr_annotations/finetune_refcoco_train.json',
        data_prefix='train2014',
    )
    ```

    The file has COCO's structure, but with one entry of `images` for each text. That entry has an
    `id`, a `file_name` and the text in `caption`. Each of the `annotations` has an `image_id` and a
    `bbox` of `[x, y, width, height]` in pixels, and may have a `segmentation`.

    What a box refers to depends on the file:

    - In RefCOCO's files, such as `finetune_refcoco+_testA.json`, a caption has one box, which is
      for the whole caption. `RefCOCOGrounding` finds these files for you in `mdetr_annotations/`.
    - In gRefCOCO's files, such as `finetune_grefcoco_val.json`, a caption has any number of boxes,
      all for the whole caption. These files have no masks.
    - In the files of Flickr30k Entities, such as `final_flickr_separateGT_val.json`, each box is
      for the phrases in its `tokens_positive`, a list of `[start, end]` character spans. Empty
      boxes are left out, and boxes that extend beyond their image are clipped.
    - In any other file, if a caption has one box, that box is for the whole caption. If it has
      several, each box is for the phrases in its `tokens_positive`.

    A caption without annotations is counted and left out.
    """

    tasks = ('grounding',)
    suffixes = ('.json',)
    layout = 'MDETR'

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Look for `images` and boxes."""
        has_boxes = bool(file.keys & {'bbox', 'phrases'})
        return self.matches(file) and 'images' in file.keys and has_boxes

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each caption."""
        return read_mdetr(file, file.json)
