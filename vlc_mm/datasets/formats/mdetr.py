"""MDETR's grounding files: RefCOCO's, gRefCOCO's and Flickr30k Entities', as MMDetection uses."""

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
    """COCO's structure, with one image entry for each text, which is its `caption`.

    A single box is for the whole caption, and so are all of gRefCOCO's. Several, and all of
    Flickr30k Entities', are for the phrases in `tokens_positive`.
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
