"""TransVG's `.pth` lists of referring expressions."""

from collections.abc import Iterator

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import number_entries
from vlc_mm.errors import InputError

_LAYOUT = 'a list of (image, mask file, box, phrase, attributes) or of (image, box, phrase)'


@FORMATS.register_module('transvg')
class TransVG(AnnotationFormat):
    """TransVG's `.pth` files of referring expressions, such as `unc/unc_train.pth`.

    ```python
    dict(
        type='GroundingDataset',
        data_root='data/coco',
        ann_file='unc/unc_train.pth',
        data_prefix='train2014',
    )
    ```

    For the three RefCOCO variants, prefer `RefCOCOGrounding`, which finds these files for you.

    A file contains one split, as a list of tuples saved by `torch.save`. Boxes are in pixels, and
    masks are not read. There are two kinds of tuple:

    - `(image, mask file, box, phrase, attributes)`, whose box is `[x, y, width, height]`. If the
      file's name contains `referit`, the box is `[x1, y1, x2, y2]` instead.
    - `(image, box, phrase)`, as in the Flickr30k files, whose box is `[x1, y1, x2, y2]`.

    The file is loaded with an allow-list of types, so it cannot run code.
    """

    tasks = ('grounding',)
    suffixes = ('.pth',)
    layout = 'TransVG'

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each tuple."""
        rows = load_pickle(file.path)
        if not isinstance(rows, list):
            raise InputError(f'{file.path} holds a {type(rows).__name__}. Expected {_LAYOUT}.')
        for where, row in number_entries(file.path, 'record', rows):
            with file.source.reporting(where, _LAYOUT):
                image, box, text = row if len(row) == 3 else (row[0], row[2], row[3])
                # RefCOCO's files hold xywh; Flickr30K's (three fields) and ReferIt's hold corners.
                box_format = 'xyxy' if len(row) == 3 or 'referit' in file.path.name else 'xywh'
                yield Record(image, text, where, box=box, box_format=box_format)
