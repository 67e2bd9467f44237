"""A user's own captions in a CSV or TSV file."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import is_caption_header, parse_caption_row
from vlc_mm.datasets.annotations.text_files import TABLE_SUFFIXES, read_table


@FORMATS.register_module('caption_table')
class CaptionTable(AnnotationFormat):
    r"""Your own captions in a CSV or TSV file, with an image column and a caption column.

    ```text
    image,caption
    photos/1.jpg,"A dog, asleep on a mat"
    ```

    ```python
    dict(type='ImageCaptionDataset', data_root='my_data', ann_file='train.csv')
    ```

    Column names are not case-sensitive. The log names any column that is not used.

    - `image` is the image's path, relative to `data_root`/`data_prefix`. Its synonyms are
      `img_path`, `image_path`, `file_name`, `filename`, `filepath`, `file_path`, `image_name`,
      `image_file`, `img`, `file` and `path`.
    - `caption` is the text. Its synonyms are `text`, `captions`, `sentence`, `description`,
      `comment` and `txt`. If the table has none of these, `title` is used, as in OpenCLIP's tables.
    - `split` is optional: `train`, `val` or `test`.
    - `url` is optional. It lets pretraining recognize the test images of other datasets.

    To give an image several captions, write several rows or add numbered columns such as
    `caption2`. A cell may also contain a list of captions, in JSON or Python syntax.

    The file's suffix is `.csv`, `.tsv`, `.txt` or `.token`, and its encoding is UTF-8, UTF-16 or
    UTF-32. Columns are separated by commas, semicolons, tabs or vertical bars. Blank rows are
    ignored, and so is a title above the header. Windows paths work too: `C:\data\a.jpg` is looked
    for in the image folder as `data/a.jpg`, and then as `a.jpg`.
    """

    suffixes = TABLE_SUFFIXES
    priority = 90
    layout = 'table'

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each row below the header."""
        rows = read_table(file.path, is_caption_header, 'image,caption', file.source.refuse)
        for where, row in rows:
            yield from parse_caption_row(file.source, where, row)
