"""VQAv2's official files, read as questions or as captions."""

import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import expecting, get_split, number_entries
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.errors import InputError

_COCO_FOLDERS = {'train': 'train2014', 'val': 'val2014', 'test': 'test2015'}


def _name_answers_file(path: Path) -> Path:
    return path.with_name(path.name.replace('OpenEnded_', '').replace('questions', 'annotations'))


def _name_image(folder: str, question: dict) -> str:
    return f'{folder}/COCO_{folder}_{int(question["image_id"]):012d}.jpg'


def _find_image_folder(file: AnnotationFile) -> str:
    """Return the COCO folder that holds the first photos, trying the file's own split first."""
    subtype = file.json.get('data_subtype') or file.path.name
    named = [f for split, f in _COCO_FOLDERS.items() if re.search(rf'(?<![a-z]){split}', subtype)]
    folders = [*named, *_COCO_FOLDERS.values()]
    for folder, question in product(folders, file.json['questions'][:50]):
        if Path(file.source.image_root, _name_image(folder, question)).is_file():
            return folder
    return folders[0]


def _read_labels(answers_file: Path) -> dict[int, dict]:
    with expecting(str(answers_file), "VQA's annotations file"):
        return {
            entry['question_id']: dict(
                gt_answer=[answer['answer'] for answer in entry['answers']],
                answer_type=entry['answer_type'],
                consensus=entry['multiple_choice_answer'],
            )
            for entry in read_json(answers_file)['annotations']
        }


@FORMATS.register_module('vqa')
class Vqa(AnnotationFormat):
    """VQAv2's official files: questions about COCO images, with ten answers each.

    ```python
    dict(
        type='VQADataset',
        data_root='data',
        ann_file='vqa/v2_OpenEnded_mscoco_train2014_questions.json',
        data_prefix='coco',
    )
    ```

    Set `ann_file` to the questions file, and keep the annotations file beside it. The annotations
    file must have the same name as the questions file, but without `OpenEnded_` and with
    `annotations` in place of `questions`. The test splits have no annotations file, so they can be
    used only with `test_mode`.

    The folder `data_root`/`data_prefix` must contain COCO's `train2014/`, `val2014/` or
    `test2015/`, with the images under their original names.

    `vlc-mm check-data` checks these files as captions by default. Pass `--format vqa` to check them
    as questions.
    """

    tasks = ('questions',)
    layout = 'VQA'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept any file of questions that no other format does."""
        return True

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Return False: these files are also a corpus of captions, and are checked as one."""
        return False

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each question, with its answers if the annotations file exists."""
        with expecting(str(file.path), "VQA's questions file"):
            folder = _find_image_folder(file)
        answers_file = _name_answers_file(file.path)
        has_answers = answers_file != file.path and answers_file.is_file()
        labels = _read_labels(answers_file) if has_answers else {}
        remark = '' if has_answers else f' (with no {answers_file.name} beside it)'
        expected = 'an "image_id", a "question_id" and a "question", as in VQA'
        for index, entry in enumerate(file.json['questions']):
            where = f'{file.path}, question {index}{remark}'
            with file.source.refusing(where, expected):
                if has_answers and entry['question_id'] not in labels:
                    raise InputError(
                        f'{where} has no answers in {answers_file}. Use the two files of one split.'
                    )
                fields = dict(coco_id=entry['image_id'], question_id=entry['question_id'])
                fields.update(labels.get(entry['question_id'], {}))
                image = _name_image(folder, entry)
                yield Record(image, entry['question'], where, get_split(entry), fields=fields)


@FORMATS.register_module('vqa_captions')
class VqaCaptions(AnnotationFormat):
    """VQAv2's official files, read as captions: each question is followed by its top answer.

    ```python
    dict(
        type='ImageCaptionDataset',
        data_root='data',
        ann_file='vqa/v2_OpenEnded_mscoco_train2014_questions.json',
        data_prefix='coco',
    )
    ```

    Set `ann_file` to the questions file. The annotations file, such as
    `v2_mscoco_train2014_annotations.json`, must be beside it, and gives each question's
    `multiple_choice_answer`. The folder `data_root`/`data_prefix` must contain COCO's `train2014/`
    or `val2014/`, with the images under their original names.
    """

    priority = 51
    layout = 'VQA'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a JSON object with `questions`."""
        return file.holds_json(dict) and 'questions' in file.json

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each question."""
        answers_file = _name_answers_file(file.path)
        if answers_file == file.path or not answers_file.is_file():
            raise InputError(
                f'{file.path} holds questions alone. Keep "questions" in its name, and put the '
                f'answers beside it as {answers_file.name}.'
            )
        with expecting(str(answers_file), "VQA's annotations file"):
            entries = read_json(file.source.watch(answers_file))['annotations']
            answers = {entry['question_id']: entry['multiple_choice_answer'] for entry in entries}
        with expecting(str(file.path), "VQA's questions file"):
            folder = _find_image_folder(file)
        expected = f'an "image_id", a "question", and its answer in {answers_file}'
        for where, entry in number_entries(file.path, 'question', file.json['questions']):
            with file.source.refusing(where, expected):
                text = f'{entry["question"]} {answers[entry["question_id"]]}'
                yield Record(_name_image(folder, entry), text, where, get_split(entry))
