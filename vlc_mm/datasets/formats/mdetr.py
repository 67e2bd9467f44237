"""MDETR's grounding files, such as `finetune_refcoco_train.json`."""

from collections import defaultdict
from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.coco import get_image_size, join_coco
from vlc_mm.datasets.annotations.fields import check_box, expecting, get_split

_LAYOUT = 'MDETR\'s layout: a "caption" in each image, a "bbox" in each annotation'


@FORMATS.register_module('mdetr')
class Mdetr(AnnotationFormat):
    """COCO's structure, with one image entry for each text, which is its `caption`."""

    tasks = ('grounding',)
    suffixes = ('.json',)
    layout = 'MDETR'

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Look for `images` and boxes."""
        has_boxes = bool(file.keys & {'bbox', 'phrases'})
        return self.matches(file) and 'images' in file.keys and has_boxes

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each caption.

        A single box is for the whole caption. Several are for the phrases in `tokens_positive`.
        """
        groups = defaultdict(list)
        for where, annotation, image in join_coco(file.path, file.json):
            groups[image['id']].append((where, annotation, image))
        for group in groups.values():
            where, first, image = group[0]
            with expecting(where, _LAYOUT):
                record = Record(image['file_name'], image['caption'], where)
                record.split = get_split(first) or get_split(image)
                record.size = get_image_size(image)
                if len(group) == 1:
                    record.box = check_box(first['bbox'], where)
                    record.segmentation = first.get('segmentation')
                else:
                    record.phrases = [
                        (span, check_box(annotation['bbox'], annotation_where))
                        for annotation_where, annotation, _ in group
                        for span in annotation['tokens_positive']
                    ]
            yield record
