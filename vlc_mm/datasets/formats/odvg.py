"""ODVG, the JSON Lines format of Grounding DINO's training data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vlc_mm.datasets.annotations import categories, fields
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.coco import get_image_size
from vlc_mm.datasets.annotations.grounding_rows import read_json_rows

_LAYOUT = (
    'ODVG\'s layout: a "filename", with "detection": {"instances": [...]} or "grounding": '
    '{"caption": TEXT, "regions": [...]}'
)


def _read_regions(photo: Record, grounding: dict) -> Iterator[Record]:
    """Yield the caption with its phrases. A phrase with no place in it is a text of its own."""
    caption, regions = grounding.get('caption') or '', grounding['regions']
    phrases: list[Any] = []
    for region in regions:
        boxes = fields.parse_boxes(region['bbox'], photo.where)
        spans = fields.get_spans(region, photo.where) if 'tokens_positive' in region else []
        if spans and len(regions) == 1:  # A referring expression; the span is only its head noun.
            yield replace(photo, text=caption, boxes=boxes)
            return
        if not spans:
            words = region['phrase']
            phrase = ' '.join(words) if isinstance(words, list) else words
            spans = fields.find_phrase(phrase, caption) if phrase else []
            if phrase == caption or len(spans) != 1:
                yield replace(photo, text=phrase or caption, boxes=boxes)
                continue
        phrases += [(span, box) for box in boxes for span in spans]
    if phrases:
        yield replace(photo, text=caption, phrases=phrases)


@FORMATS.register_module('odvg')
class Odvg(AnnotationFormat):
    """Grounding DINO's ODVG (object detection and visual grounding) files, with one image per line.

    ```python
    dict(
        type='GroundingDataset',
        data_root='data/coco',
        ann_file='annotations/instances_train2017_od.json',
        data_prefix='train2017',
        label_map='annotations/coco2017_label_map.json',
    )
    ```

    The file contains JSON Lines, although its suffix may be `.json`. Each line has a `filename`
    relative to `data_root`/`data_prefix`, and may have a `height`, a `width` and a `split`. Every
    `bbox` is `[x1, y1, x2, y2]` in pixels. Empty boxes are left out, and boxes that extend beyond
    their image are clipped.

    A line with `"detection": {"instances": [...]}` is read as a detection file, as described under
    `coco_instances`. Each instance has a `bbox`, and a `label` or a `category`. Category names come
    from the dataset's `label_map`, which MMDetection calls `label_map_file`, or else from each
    instance's `category`.

    A line with `"grounding": {"caption": TEXT, "regions": [...]}` gives a caption with phrases.
    Each region has one box or several in `bbox`, and is read as follows:

    - Its `tokens_positive` lists the `[start, end]` character spans of its phrase. If the line has
      only this region, the box is for the whole caption, as in the converted RefCOCO files.
    - Without `tokens_positive`, its `phrase` is looked for in the caption. If the phrase occurs
      exactly once and is not the whole caption, that occurrence is its span. Otherwise, the phrase
      becomes the text of a separate sample.
    """

    tasks = ('grounding',)
    priority = 40
    layout = 'ODVG'

    def matches(self, file: AnnotationFile) -> bool:
        """Look for its keys. MMDetection's converters give these files the suffix `.json`."""
        return 'filename' in file.keys and bool(file.keys & {'detection', 'grounding'})

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each caption, and for each category in each photo."""
        source = file.source
        source.mends_boxes = True
        detections = categories.Detections(source)
        for where, row in read_json_rows(file):
            with source.reporting(where, _LAYOUT):
                photo = Record(row['filename'], '', where, fields.get_split(row))
                photo.size = get_image_size(row)
                if grounding := row.get('grounding'):
                    if not grounding['regions']:
                        source.count('caption(s) have no region, and are left out', where)
                    yield from _read_regions(photo, grounding)
                if not grounding or row.get('detection'):
                    objects = row['detection']['instances']
                    labels = [
                        (o.get('label'), o.get('category'), o['bbox'], categories.is_crowd(o))
                        for o in objects
                    ]
                    detections.add(photo, labels)
        yield from detections.make_records()
