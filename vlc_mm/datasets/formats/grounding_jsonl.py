"""A user's own referring expressions, or the output of `vlc-mm ground --json`, in JSON Lines."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations import grounding_rows
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import IMAGE_NAMES
from vlc_mm.datasets.annotations.text_files import JSON_LINES


@FORMATS.register_module('grounding_jsonl')
class GroundingJsonLines(AnnotationFormat):
    """An `image` and a `text` on each line, with a `bbox`, `phrases` or both.

    `phrases` gives boxes to parts of the text: `[{"text": "a dog", "bbox": [x, y, w, h]}, ...]`.
    A line may also have a `split`, and a `segmentation` in COCO's format.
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
