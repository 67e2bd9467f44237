"""A-OKVQA's files, such as `aokvqa_v1p0_val.json`."""

from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import check_choices, get_split, number_entries

_LAYOUT = 'a "split", "image_id", "question_id" and "question", as in A-OKVQA'


@FORMATS.register_module('aokvqa')
class AOkVqa(AnnotationFormat):
    """A-OKVQA's official files: questions about COCO 2017 images, with choices and direct answers.

    Put the file beside COCO's `train2017/`, `val2017/` and `test2017/` folders:

    ```python
    dict(type='VQADataset', data_root='data/coco', ann_file='aokvqa_v1p0_train.json')
    ```

    The file is a JSON list. Each entry needs a `split`, an `image_id`, a `question_id` and a
    `question`. The split and the id give the image's path, such as `val2017/000000000139.jpg`. The
    labels are `choices`, `correct_choice_idx`, `direct_answers` and `difficult_direct_answer`, and
    each is optional. Training needs a correct choice or direct answers.

    A file that contains only one split is used whole, so you can also train on the validation
    file.
    """

    tasks = ('questions',)
    priority = 31
    layout = 'A-OKVQA'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept any JSON list, whatever its suffix."""
        return isinstance(file.json, list)

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Look for a `question` with `choices`."""
        return {'question', 'choices'} <= file.keys

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each question."""
        # An official file is one split, and may be trained on whichever that is.
        is_mixed = len({get_split(row) for row in file.json if isinstance(row, dict)}) > 1
        for where, row in number_entries(file.path, 'question', file.json):
            with file.source.refusing(where, _LAYOUT):
                image = f'{row["split"]}2017/{int(row["image_id"]):012d}.jpg'
                fields = dict(check_choices(row, where), question_id=row['question_id'])
                fields['difficult'] = bool(row.get('difficult_direct_answer'))
                if answers := row.get('direct_answers'):
                    fields['gt_answer'] = [str(answer) for answer in answers]
                split = get_split(row) if is_mixed else ''
                yield Record(image, row['question'], where, split, fields=fields)
