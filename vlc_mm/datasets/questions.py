"""The dataset for visual question answering, and the transform that packs its samples."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmpretrain.registry import DATASETS, TRANSFORMS

from vlc_mm.datasets.annotations.fields import expecting, number_entries
from vlc_mm.datasets.annotations.image_info import read_image_info
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.datasets.identity import digest
from vlc_mm.datasets.quick_transforms import PlanarPackInputs
from vlc_mm.datasets.records import RecordDataset
from vlc_mm.errors import InputError
from vlc_mm.text.answer_lists import STANDARD_COUNT, select_common_answers
from vlc_mm.text.answers import normalise_answer


def _pop_consensus(record: dict) -> str:
    """Return a question's most common answer, and remove VQA's own note of it from the record."""
    answers = record.get('gt_answer') or [record['choices'][record['gt_choice']]]
    return record.pop('consensus', None) or select_common_answers(Counter(answers), 1)[0]


@DATASETS.register_module()
class VQADataset(RecordDataset):
    """Questions about images, in the `vqa`, `aokvqa` or `question_jsonl` format.

    A sample has an `img_path`, a `question` and a `question_id`. If the file gives labels, it also
    has a list of answers in `gt_answer`, or `choices` with the right index in `gt_choice`.

    Args:
        ann_file: One annotation file or a list, relative to `data_root`.
        hold_out: The number of questions to hold out for validation, from the last file in
            `ann_file`. With `test_mode`, only these questions are taken. Training skips every
            question about an image that has a held-out question. Do not combine this with
            `val_ratio`.
        genome_file: Visual Genome's `question_answers.json`, with `image_data.json` beside it. Its
            questions about the training images are added, if their answer is among the 3,129 most
            common.
        **kwargs: The other arguments of `FileDataset`, such as `data_root`, `data_prefix`, `split`,
            `pipeline` and `test_mode`.

    Attributes:
        answer_counts: For each answer, the number of questions whose most common answer it is.
    """

    task = 'questions'
    label_keys = ('gt_answer', 'gt_choice')
    text_key = 'question'

    def __init__(
        self,
        ann_file: str | Sequence[str] = '',
        *,
        hold_out: int = 0,
        genome_file: str | None = None,
        **kwargs: Any,
    ) -> None:
        *self.earlier_files, last = [ann_file] if isinstance(ann_file, str) else ann_file or ['']
        if not last:
            raise InputError('VQADataset has no ann_file. Set it in the config.')
        if hold_out and kwargs.get('val_ratio'):
            raise InputError('hold_out and val_ratio both hold out photos. Set hold_out=0.')
        self.hold_out = hold_out
        self.genome_file = genome_file
        self.answer_counts = Counter[str]()
        super().__init__(last, **kwargs)

    def _locate(self, file: str) -> Path:
        path = Path(self.data_root, os.path.expanduser(file))
        if not path.is_file():
            raise self.missing(f'The annotation file {path} does not exist')
        return path

    def _choose_held_out(self, records: list[dict]) -> list[dict]:
        if not 0 <= self.hold_out <= len(records):
            raise InputError(
                f'hold_out is {self.hold_out}, and {self.ann_file} has {len(records)} questions. '
                'Lower it; 0 holds out none.'
            )
        if not self.hold_out:
            return []
        # By a hash of the photo's name, so that every machine chooses alike.
        shuffled = sorted(records, key=lambda record: digest(os.path.basename(record['img_path'])))
        return shuffled[: self.hold_out]

    def _read_genome_questions(self, path: Path, training: list[dict]) -> Iterator[dict]:
        """Yield Visual Genome's questions about the `training` photos that have a common answer."""
        if not (table := path.with_name('image_data.json')).is_file():
            raise InputError(f"{path} needs Visual Genome's image_data.json. Put it beside it.")
        coco_ids = {name: info.coco_id for name, info in read_image_info(table).items()}
        photos = {record.get('coco_id'): record['img_path'] for record in training}
        common = select_common_answers(self.answer_counts, STANDARD_COUNT)
        answers = set(map(normalise_answer, common))
        for where, entry in number_entries(path, 'entry', read_json(path)):
            with expecting(where, 'an "id" with "qas", as in Visual Genome'):
                if (photo := photos.get(coco_ids.get(str(entry['id'])) or -1)) is None:
                    continue
                for qa in entry['qas']:
                    answer = normalise_answer(qa['answer'])
                    if answer in answers and qa['question'].strip():
                        record = dict(question=qa['question'], question_id=f'vg{qa["qa_id"]}')
                        yield dict(record, where=where, img_path=photo, gt_answer=[answer])

    def read_records(self) -> list[dict]:
        """Return the questions to test or to train on, and fill `answer_counts`."""
        files = [*map(self._locate, self.earlier_files), Path(self.ann_file)]
        genome_file = self.genome_file and self._locate(self.genome_file)
        parts = [self.read_annotations(file) for file in files]
        for record in parts[-1]:
            record.fields['in_last_file'] = True
        records = list(map(self.to_dict, self.select_split(list(chain.from_iterable(parts)))))
        held_out = self._choose_held_out([r for r in records if r.pop('in_last_file', False)])
        labelled = (record for record in records if record.keys() & self.label_keys)
        self.answer_counts = Counter(map(_pop_consensus, labelled))
        if self.test_mode:
            return held_out or records
        held_out_photos = {record['img_path'] for record in held_out}
        training = [record for record in records if record['img_path'] not in held_out_photos]
        if not genome_file:
            return training
        added = list(self._read_genome_questions(genome_file, training))
        print_log(f'{genome_file} adds {len(added)} questions to {len(training)}.', 'current')
        return training + added


@TRANSFORMS.register_module()
class PackQuestionInputs(PlanarPackInputs):
    """Pack a sample like MMPretrain's `PackInputs`, keeping its question, labels and id."""

    def __init__(self) -> None:
        super().__init__(
            algorithm_keys=('question', 'gt_answer', 'choices', 'gt_choice'),
            meta_keys=('sample_idx', 'img_path', 'question_id', 'answer_type', 'difficult'),
        )
