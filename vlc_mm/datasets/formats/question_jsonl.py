"""A user's own questions, in JSON Lines."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations import fields
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.text_files import JSON_LINES, parse_text_list, read_json_lines

_LAYOUT = '{"image": PATH, "question": TEXT, "answers": [TEXT, ...]}'


@FORMATS.register_module('question_jsonl')
class QuestionJsonLines(AnnotationFormat):
    """One `{"image": PATH, "question": TEXT, "answers": [TEXT, ...]}` on each line."""

    tasks = ('questions',)
    suffixes = JSON_LINES
    priority = 30
    layout = 'JSON Lines'

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Look for a `question` and no caption."""
        is_question = 'question' in file.keys and file.keys.isdisjoint(fields.CAPTION_NAMES)
        return is_question and self.matches(file)

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each line, with the answers, choices and id that it gives."""
        for where, row in read_json_lines(file.path, file.source.refuse):
            with file.source.refusing(where, _LAYOUT):
                image = fields.get_field(row, fields.IMAGE_NAMES, where)
                question = fields.get_field(row, ('question', 'text'), where)
                labels = fields.check_choices(row, where)
                if isinstance(row.get('question_id'), list | dict):
                    raise TypeError('the question_id is neither a number nor a string')
                if row.get('question_id') is not None:
                    labels['question_id'] = row['question_id']
                answers = row.get('answers', row.get('answer'))
                if isinstance(answers, str) and (listed := parse_text_list(answers)) is not None:
                    answers = listed
                if answers not in (None, []):
                    answers = answers if isinstance(answers, list) else [answers]
                    labels['gt_answer'] = [fields.check_answer(answer, where) for answer in answers]
                if row.get('answer_type'):
                    labels['answer_type'] = str(row['answer_type'])
                yield Record(image, question, where, fields.get_split(row), fields=labels)
