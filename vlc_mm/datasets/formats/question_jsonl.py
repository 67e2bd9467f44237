"""A user's own questions, in JSON Lines."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations import fields
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.text_files import JSON_LINES, parse_text_list, read_json_lines

_LAYOUT = '{"image": PATH, "question": TEXT, "answers": [TEXT, ...]}'


@FORMATS.register_module('question_jsonl')
class QuestionJsonLines(AnnotationFormat):
    """Your own questions and answers in JSON Lines (`.jsonl` or `.ndjson`).

    ```json
    {"image": "a.jpg", "question": "What is on the mat?", "answers": ["cat", "a cat"]}
    ```

    ```python
    dict(type='VQADataset', data_root='my_questions', ann_file='train.jsonl')
    ```

    - `image` is the image's path, relative to `data_root`/`data_prefix`. Synonyms such as
      `file_name` and `image_path` work too.
    - `question`, or `text`, is the question.
    - `answers`, or `answer`, is one answer or a list. Numbers are read as text, and true and false
      as "yes" and "no".
    - `choices` lists two or more options for a multiple-choice question. `correct_choice_idx` is
      the index of the right one, counted from 0.
    - `question_id` must be unique. The default is the question's position in the file.
    - `answer_type` groups the questions, so that accuracy is also reported for each type.
    - `split` is `train`, `val` or `test`.

    Only `image` and `question` are always required. Training also needs answers or a correct
    choice.
    """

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
