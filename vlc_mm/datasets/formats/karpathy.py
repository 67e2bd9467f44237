"""Karpathy's splits: `dataset_coco.json` and `dataset_flickr30k.json`."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import make_captions
from vlc_mm.datasets.annotations.fields import get_first_keys, number_entries
from vlc_mm.datasets.identity import make_flickr_url


@FORMATS.register_module('karpathy')
class Karpathy(AnnotationFormat):
    """Karpathy's splits of COCO and Flickr30K: `dataset_coco.json` and `dataset_flickr30k.json`.

    For COCO, put the file beside the `train2014/` and `val2014/` folders. For Flickr30K, set
    `data_prefix` to the image folder.

    ```python
    dict(type='ImageCaptionDataset', data_root='data/coco', ann_file='dataset_coco.json')
    ```

    The file is a JSON object with a list of `images`. Each image has a `filename`, an optional
    folder in `filepath`, a `split`, and `sentences` whose `raw` fields are the captions.

    By default, a dataset takes the `train` and `restval` splits, or `val` with `test_mode`. Set
    `split='test'` for the test set.
    """

    layout = 'Karpathy'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a JSON object whose first image has `sentences`."""
        return file.holds_json(dict) and 'sentences' in get_first_keys(file.json.get('images'))

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each sentence, in every split."""
        from_flickr = file.json.get('dataset') == 'flickr30k'
        expected = 'a "filename", a "split" and "sentences" with "raw" texts'
        for where, image in number_entries(file.path, 'image', file.json['images']):
            with file.source.refusing(where, expected):
                name = PurePosixPath(image.get('filepath', ''), image['filename'])
                texts = [sentence['raw'] for sentence in image['sentences']]
                url = make_flickr_url(name.stem) if from_flickr else ''
                yield from make_captions(str(name), texts, where, url=url, split=image['split'])
