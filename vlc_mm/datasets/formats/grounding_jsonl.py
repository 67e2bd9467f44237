"""A user's own referring expressions, in JSON Lines."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations import fields
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.text_files import JSON_LINES, read_json_lines
from vlc_mm.errors import InputError

_EXPECTED_ROW = '{"image": PATH, "text": TEXT, "bbox": [x, y, width, height]}'
_TEXT_NAMES = ('text', 'expression', 'phrase', 'sentence', 'caption', 'query')


def _parse_phrase(phrase: dict, text: str, where: str) -> tuple[fields.Span, fields.Box]:
    """Return a phrase's character span and xyxy box. Without a `span`, find its `text` in `text`.

    The span is checked later, as it is for every format.
    """
    box = fields.check_box(phrase['bbox'], where)
    if 'span' in phrase:
        return phrase['span'], box
    if (count := text.count(phrase['text'])) != 1:
        raise InputError(
            f'{where}: the phrase {phrase["text"]!r} occurs {count} times in the text. '
            'Give its "span": [start, end] in characters.'
        )
    start = text.index(phrase['text'])
    return (start, start + len(phrase['text'])), box


@FORMATS.register_module('grounding_jsonl')
class GroundingJsonLines(AnnotationFormat):
    """An `image` and a `text` on each line, with a `bbox`, `phrases` or both.

    `phrases` gives boxes to parts of the text: `[{"text": "a dog", "bbox": [x, y, w, h]}, ...]`.
    A line may also have a `split`, and a `segmentation` in COCO's format.
    """

    tasks = ('grounding',)
    suffixes = JSON_LINES
    layout = 'JSON Lines'

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Return whether the file is clearly for grounding. Other tasks use JSON Lines too."""
        return self.matches(file) and bool(file.keys & {'bbox', 'phrases'})

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each line."""
        for where, row in read_json_lines(file.path):
            with fields.expecting(where, _EXPECTED_ROW):
                text = fields.check_text(fields.get_field(row, _TEXT_NAMES, where), where)
                record = Record(fields.get_field(row, fields.IMAGE_NAMES, where), text, where)
                record.phrases = [_parse_phrase(p, text, where) for p in row.get('phrases') or ()]
                if row.get('bbox') is not None or not record.phrases:  # Else it is optional.
                    record.box = fields.check_box(row['bbox'], where)
                record.segmentation = row.get('segmentation')
                record.split = fields.get_split(row)
            yield record
