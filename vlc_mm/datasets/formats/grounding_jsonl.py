"""A user's own referring expressions, or the output of `vlc-mm ground --json`, in JSON Lines."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations import grounding_rows
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import IMAGE_NAMES
from vlc_mm.datasets.annotations.text_files import JSON_LINES


@FORMATS.register_module('grounding_jsonl')
class GroundingJsonLines(AnnotationFormat):
    """Your own texts and boxes in JSON Lines, or the output of `vlc-mm ground --json`.

    ```json
    {"image": "1.jpg", "text": "the dog on the left", "bbox": [12, 40, 180, 150]}
    {"image": "1.jpg", "text": "both dogs", "bbox": [[12, 40, 180, 150], [200, 60, 90, 120]]}
    {"image": "1.jpg", "text": "a cat", "bbox": []}
    {"image": "2.jpg", "text": "a boy runs", "phrases": [{"text": "boy", "bbox": [5, 8, 40, 90]}]}
    ```

    ```python
    dict(type='GroundingDataset', data_root='my_data', ann_file='train.jsonl')
    ```

    Keys are not case-sensitive. The log names any key that is not used.

    - `image` is the image's path, relative to `data_root`/`data_prefix`. Synonyms such as
      `file_name` and `image_path` work too.
    - `text` is one text or a list, and numbered keys such as `text2` add more. Each text gets all
      the boxes of its row. The synonyms are `expression`, `phrase`, `sentence`, `caption` and
      `query`.
    - `bbox` is `[x, y, width, height]` in pixels. Give a list of boxes for several objects, and
      `[]` for none. A missing or null box is an error, because the row may simply be unlabeled.
    - `phrases` is an optional list of phrases in the text, with their boxes. Each phrase has a
      `bbox`, and either a `text` that occurs exactly once in the row's text or a `span` of
      `[start, end]` character offsets. A row with phrases needs no `bbox` of its own.
    - `width` and `height` are optional, and give the size at which the image was annotated. An
      image of another size is an error.
    - `split` is optional: `train`, `val` or `test`.
    - `segmentation` is optional: COCO polygons or a run-length encoding, used only for scoring.
    - `found` is optional. If it is false, `no` or 0, the text refers to no object.

    You can give the box under other keys. The keys decide how the four numbers are read, unless you
    set the dataset's `box_format`.

    | Keys | Read as |
    |---|---|
    | `bbox` or `bboxes` | `xywh` |
    | `x`, `y`, `width`, `height` or `x`, `y`, `w`, `h` | `xywh` |
    | `left`, `top`, `width`, `height` | `xywh` |
    | `bbox_x`, `bbox_y`, `bbox_width`, `bbox_height` | `xywh` |
    | `boxes` or `box`, as `vlc-mm ground --json` writes them (scores are ignored) | `xyxy` |
    | `x1`, `y1`, `x2`, `y2` or `x0`, `y0`, `x1`, `y1` | `xyxy` |
    | `xmin`, `ymin`, `xmax`, `ymax` or `x_min`, `y_min`, `x_max`, `y_max` | `xyxy` |
    | `left`, `top`, `right`, `bottom` | `xyxy` |
    | `cx`, `cy`, `width`, `height` or `cx`, `cy`, `w`, `h` | `cxcywh` |
    | `x_center`, `y_center`, `width`, `height` | `cxcywh` |

    Each row is a separate sample. If your file has one row for each box of a text, set the
    dataset's `merge_rows=True`.

    Rows with a `category`, `class` or `label` instead of a text are read as detections, as in
    `coco_instances`. So are rows with `"objects": {"bbox": [...], "category": [...]}`. Such rows
    may have an `iscrowd` flag. If the categories are numbers, name them with the dataset's
    `label_map`.
    """

    tasks = ('grounding',)
    suffixes = JSON_LINES
    priority = 46
    layout = 'JSON Lines'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept JSON Lines, even under the suffix `.json`, as the output of `--json` is named."""
        if file.suffix != '.json':
            return super().matches(file)
        return not next(grounding_rows.peek_json_rows(file), {}).keys().isdisjoint(IMAGE_NAMES)

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Return whether the file is clearly for grounding. Other tasks use JSON Lines too."""
        rows = grounding_rows.peek_json_rows(file)
        return self.matches(file) and any(map(grounding_rows.has_boxes, rows))

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each text of each line."""
        return grounding_rows.parse_rows(file.source, grounding_rows.read_json_rows(file))
