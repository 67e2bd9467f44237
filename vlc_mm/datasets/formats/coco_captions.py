"""COCO's caption files, such as `captions_train2017.json`."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import make_captions
from vlc_mm.datasets.annotations.coco import join_coco
from vlc_mm.datasets.annotations.fields import get_split


@FORMATS.register_module('coco_captions')
class CocoCaptions(AnnotationFormat):
    """COCO's caption files, such as `captions_train2017.json`.

    ```python
    dict(
        type='ImageCaptionDataset',
        data_root='data/coco',
        ann_file='annotations/captions_train2017.json',
        data_prefix='train2017',
    )
    ```

    The file is a JSON object with two lists. Each of its `images` has an `id` and a `file_name`,
    which is relative to `data_root`/`data_prefix`. Each of its `annotations` has an `image_id` and
    a `caption`. An image or an annotation may also have a `split`. An image's `flickr_url` or
    `coco_url` lets pretraining recognize it as a test image of another dataset.

    A `.json` file that matches no other caption format is read in this format.
    """

    suffixes = ('.json',)
    priority = 90
    layout = 'COCO captions'

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each annotation, with its image's Flickr or COCO URL."""
        expected = "COCO's captions file, such as captions_train2017.json"
        for where, annotation, image in join_coco(file.path, file.json, file.source.refuse):
            with file.source.refusing(where, expected):
                url = image.get('flickr_url') or image.get('coco_url') or ''
                extras = dict(url=url, split=get_split(annotation) or get_split(image))
                yield from make_captions(image['file_name'], annotation['caption'], where, **extras)
