"""VQAv2 as captions: each question, followed by its most common answer."""

import re
from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.readers.records import Caption, expecting
from vlc_mm.datasets.readers.source import AnnotationSource
from vlc_mm.datasets.readers.text_files import read_json
from vlc_mm.errors import InputError


def read_vqa(source: AnnotationSource, path: Path, content: dict) -> Iterator[Caption]:
    source.layout = 'VQA'
    name = path.name.replace('OpenEnded_', '').replace('questions', 'annotations')
    if name == path.name or not (answers_file := path.with_name(name)).is_file():
        raise InputError(
            f'{path} holds questions alone. Keep "questions" in its name, and put the answers '
            f'beside it as {name}.'
        )
    with expecting(str(answers_file), "VQA's annotations file"):
        annotations = read_json(source.watch(answers_file))['annotations']
        answers = {entry['question_id']: entry['multiple_choice_answer'] for entry in annotations}
    stated = content.get('data_subtype') or path.name
    folder = 'val2014' if re.search(r'(?<![a-z])val(?![a-z])', stated) else 'train2014'
    for index, entry in enumerate(content['questions']):
        where = f'{path}, question {index}'
        with expecting(where, f'an "image_id", a "question", and its answer in {name}'):
            text = f'{entry["question"]} {answers[entry["question_id"]]}'
            image = f'{folder}/COCO_{folder}_{entry["image_id"]:012d}.jpg'
            yield from source.pairs(where, image, text)
