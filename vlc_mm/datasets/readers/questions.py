"""Questions about images: VQAv2, A-OKVQA, Visual Genome, and a user's JSON Lines."""

import math
import os
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from vlc_mm.datasets.images import image_path
from vlc_mm.datasets.readers.image_info import read_image_info
from vlc_mm.datasets.readers.records import checked_image, checked_text, expecting
from vlc_mm.datasets.readers.text_files import JSON_LINES, read_json, read_json_lines
from vlc_mm.datasets.readers.user_files import IMAGE_NAMES, field
from vlc_mm.errors import InputError
from vlc_mm.text.answers import normalise_answer

_COCO_FOLDERS = {'train': 'train2014', 'val': 'val2014', 'test': 'test2015'}
_OWN_LAYOUT = '{"image": PATH, "question": TEXT, "answers": [TEXT, ...]}'


def _answer(value: Any, where: str) -> str:
    value = value['answer'] if isinstance(value, dict) else value
    if isinstance(value, bool):
        return 'yes' if value else 'no'
    # A table's export writes 2 as 2.0, and a gap as NaN.
    if isinstance(value, int | float) and math.isfinite(value):
        value = str(value).removesuffix('.0')
    return checked_text(value, where).strip()


def _choices(row: dict, where: str) -> dict[str, Any]:
    if (choices := row.get('choices')) is None:
        return {}
    if not isinstance(choices, list) or len(choices) < 2:
        raise InputError(f'{where}: the choices are {choices!r}. Give a list of two or more.')
    found: dict[str, Any] = {'choices': [_answer(choice, where) for choice in choices]}
    if (right := row.get('correct_choice_idx')) is not None:
        if isinstance(right, bool) or right not in range(len(choices)):
            raise InputError(
                f'{where}: correct_choice_idx is {right!r}. Give a number from 0 to '
                f'{len(choices) - 1}.'
            )
        found['gt_choice'] = int(right)
    return found


def _own_questions(path: Path, root: str) -> Iterator[dict]:
    for index, (where, row) in enumerate(read_json_lines(path)):
        with expecting(where, _OWN_LAYOUT):
            record = dict(
                where=where,
                img_path=image_path(root, checked_image(field(row, IMAGE_NAMES, where), where)),
                question=checked_text(field(row, ('question', 'text'), where), where),
                question_id=index if row.get('question_id') is None else row['question_id'],
                **_choices(row, where),
            )
            if isinstance(record['question_id'], list | dict):
                raise TypeError('the question_id is neither a number nor a string')
            answers = row.get('answers', row.get('answer'))
            if answers not in (None, []):
                listed = answers if isinstance(answers, list) else [answers]
                record['gt_answer'] = [_answer(answer, where) for answer in listed]
            if row.get('answer_type'):
                record['answer_type'] = str(row['answer_type'])
        yield record


def _aokvqa(path: Path, content: list, root: str) -> Iterator[dict]:
    for index, row in enumerate(content):
        where = f'{path}, question {index}'
        with expecting(where, 'a "split", "image_id", "question_id" and "question", as in A-OKVQA'):
            record = dict(
                where=where,
                img_path=image_path(root, f'{row["split"]}2017/{int(row["image_id"]):012d}.jpg'),
                question=checked_text(row['question'], where),
                question_id=row['question_id'],
                difficult=bool(row.get('difficult_direct_answer')),
                **_choices(row, where),
            )
            if answers := row.get('direct_answers'):
                record['gt_answer'] = [*map(str, answers)]
        yield record


def _vqa_labels(path: Path) -> tuple[Path, dict[int, dict] | None]:
    name = path.name.replace('OpenEnded_', '').replace('questions', 'annotations')
    file = path.with_name(name)
    if file == path or not file.is_file():
        return file, None
    with expecting(str(file), "VQA's annotations file"):
        return file, {
            entry['question_id']: dict(
                gt_answer=[answer['answer'] for answer in entry['answers']],
                answer_type=entry['answer_type'],
                consensus=entry['multiple_choice_answer'],
            )
            for entry in read_json(file)['annotations']
        }


def _vqa(path: Path, content: dict, root: str) -> Iterator[dict]:
    def photo(folder: str, entry: dict) -> str:
        return image_path(root, f'{folder}/COCO_{folder}_{int(entry["image_id"]):012d}.jpg')

    with expecting(str(path), "VQA's questions file"):
        questions, stated = content['questions'], content.get('data_subtype') or path.name
        named = [
            f for split, f in _COCO_FOLDERS.items() if re.search(rf'(?<![a-z]){split}', stated)
        ]
        # A split of one's own may be named otherwise than the folder that holds its photos.
        folders = [*named, *_COCO_FOLDERS.values()]
        holding = (f for f in folders if any(os.path.isfile(photo(f, q)) for q in questions[:50]))
        folder = next(holding, folders[0])
    labels_file, labels = _vqa_labels(path)
    for index, entry in enumerate(questions):
        where = f'{path}, question {index}'
        with expecting(where, 'an "image_id", a "question_id" and a "question", as in VQA'):
            if labels is not None and entry['question_id'] not in labels:
                raise InputError(
                    f'{where} has no answers in {labels_file}. Use the two files of one split.'
                )
            record = dict(
                where=where + f' (with no {labels_file.name} beside it)' * (labels is None),
                img_path=photo(folder, entry),
                coco_id=entry['image_id'],
                question=checked_text(entry['question'], where),
                question_id=entry['question_id'],
                **(labels[entry['question_id']] if labels else {}),
            )
        yield record


def read_questions(path: Path, root: str) -> list[dict]:
    if path.suffix.lower() in JSON_LINES:
        records = list(_own_questions(path, root))
    elif isinstance(content := read_json(path), list):
        records = list(_aokvqa(path, content, root))
    else:
        records = list(_vqa(path, content, root))
    counts = Counter(record['question_id'] for record in records)
    for record in reversed(records):
        if counts[record['question_id']] > 1:
            raise InputError(
                f'{record["where"]}: the question_id {record["question_id"]!r} is used twice. '
                'Give each question its own.'
            )
    return records


def read_genome_questions(
    path: Path, photos: Mapping[int, str], answers: Container[str]
) -> Iterator[dict]:
    """Those about `photos`, given as paths by COCO id, whose answer is among `answers`."""
    if not (table := path.with_name('image_data.json')).is_file():
        raise InputError(f"{path} needs Visual Genome's image_data.json. Put it in that folder.")
    coco_ids = {name: info.coco_id for name, info in read_image_info(table).items()}
    for index, entry in enumerate(read_json(path)):
        where = f'{path}, entry {index}'
        with expecting(where, 'an "id" with "qas", as in Visual Genome'):
            photo = photos.get(coco_ids.get(str(entry['id'])) or -1)
            for qa in entry['qas'] if photo else ():
                if (answer := normalise_answer(qa['answer'])) in answers and qa['question'].strip():
                    record = dict(question=qa['question'], question_id=f'vg{qa["qa_id"]}')
                    yield dict(record, where=where, img_path=photo, gt_answer=[answer])
