"""Questions about images, with their answers."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmpretrain.datasets import PackInputs
from mmpretrain.registry import DATASETS, TRANSFORMS

from vlc_mm.datasets.identity import digest
from vlc_mm.datasets.readers.questions import read_genome_questions, read_questions
from vlc_mm.datasets.records import RecordDataset
from vlc_mm.errors import InputError
from vlc_mm.text.answer_lists import STANDARD_COUNT, commonest_answers
from vlc_mm.text.answers import normalise_answer


def _consensus(record: dict) -> str:
    given = record.get('gt_answer') or [record['choices'][record['gt_choice']]]
    stated = record.pop('consensus', None)
    return stated or commonest_answers(Counter(given), 1)[0]


@DATASETS.register_module()
class VQADataset(RecordDataset):
    """VQAv2's questions file with its annotations beside it, A-OKVQA's file, or JSON Lines.

    Args:
        ann_file: One file or several.
        hold_out: This many questions of the last file are all that `test_mode` takes. Training
            takes no question about their photos.
        genome_file: Visual Genome's `question_answers.json`. Its questions about the training
            photos are added, where the answer is one of the 3,129 commonest.

    Attributes:
        answer_counts: How many questions have each answer as their commonest.
    """

    task = 'questions'
    label_keys = ('gt_answer', 'gt_choice')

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
        self.hold_out, self.genome_file = hold_out, genome_file
        self.answer_counts = Counter[str]()
        super().__init__(last, **kwargs)

    def _existing(self, file: str) -> Path:
        path = Path(self.data_root, os.path.expanduser(file))
        if not path.is_file():
            raise self.missing(f'The annotation file {path} does not exist')
        return path

    def _held_out(self, records: list[dict]) -> list[dict]:
        if not 0 <= self.hold_out <= len(records):
            raise InputError(
                f'hold_out is {self.hold_out}, and {self.ann_file} has {len(records)} questions. '
                'Lower it; 0 holds out none.'
            )
        if not self.hold_out:
            return []
        # By the photo's name, so that every machine chooses alike.
        order = {p: digest(os.path.basename(p)) for p in {r['img_path'] for r in records}}
        return sorted(records, key=lambda record: order[record['img_path']])[: self.hold_out]

    def read_records(self) -> Iterator[dict]:
        earlier = [*map(self._existing, self.earlier_files)]
        genome = self.genome_file and self._existing(self.genome_file)
        parts = [read_questions(file, self.image_root) for file in [*earlier, Path(self.ann_file)]]
        records, held = [record for part in parts for record in part], self._held_out(parts[-1])
        labelled = (r for r in records if any(key in r for key in self.label_keys))
        self.answer_counts = Counter(map(_consensus, labelled))
        if self.test_mode:
            yield from held or records
            return
        held_photos = {record['img_path'] for record in held}
        kept = [record for record in records if record['img_path'] not in held_photos]
        yield from kept
        if genome:
            photos = {r['coco_id']: r['img_path'] for r in kept if 'coco_id' in r}
            answers = {
                *map(normalise_answer, commonest_answers(self.answer_counts, STANDARD_COUNT))
            }
            added = list(read_genome_questions(genome, photos, answers))
            print_log(f'{genome} adds {len(added)} questions to {len(kept)}.', logger='current')
            yield from added


@TRANSFORMS.register_module()
class PackQuestionInputs(PackInputs):
    """MMPretrain's `PackInputs` with a question's fields."""

    def __init__(self) -> None:
        super().__init__(
            algorithm_keys=('question', 'gt_answer', 'choices', 'gt_choice'),
            meta_keys=('sample_idx', 'img_path', 'question_id', 'answer_type', 'difficult'),
        )
