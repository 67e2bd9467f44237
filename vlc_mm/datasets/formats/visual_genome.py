"""Visual Genome and GQA, which annotate the same images, read as captions for pretraining."""

import os
from collections.abc import Callable, Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.caption_rows import make_captions
from vlc_mm.datasets.annotations.fields import get_first_keys, number_entries
from vlc_mm.errors import InputError


def _make_image_namer(file: AnnotationFile) -> Callable[[object], str]:
    """Return a function from an image's id to its path, by way of `image_data.json`."""
    source = file.source
    source.find_genome_table(file.path)
    # The official archives make two folders, which many users merge into one.
    two_folders = source.watch(os.path.join(source.image_root, 'VG_100K')).is_dir()

    def name_image(image_id: object) -> str:
        info = source.known_images.get(str(image_id))
        return f'{info.folder}/{image_id}.jpg' if info and two_folders else f'{image_id}.jpg'

    return name_image


@FORMATS.register_module('visual_genome')
class VisualGenome(AnnotationFormat):
    """Visual Genome's `region_descriptions.json` or `question_answers.json`, read as captions.

    ```python
    dict(
        type='ImageCaptionDataset',
        data_root='data/vg',
        ann_file='region_descriptions.json',
        texts_per_image=8,
    )
    ```

    Put `image_data.json` beside the file, or name it with the dataset's `image_info`. It is
    required, because it says which images are also in COCO and may be held out. The images may be
    in `VG_100K/` and `VG_100K_2/` under `data_root`/`data_prefix`, or directly in that folder.

    Each region's phrase becomes a caption of the whole image, and its box is ignored. Each question
    is joined with its answer to form one caption. Repeated and empty texts are left out. The
    dataset's `texts_per_image` keeps only the first few texts of each image.
    """

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a JSON list whose first entry has `regions` or `qas`."""
        return file.holds_json(list) and bool(get_first_keys(file.json) & {'regions', 'qas'})

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each distinct phrase or question of each photo."""
        has_regions = 'regions' in file.json[0]
        file.source.layout = f'Visual Genome {"regions" if has_regions else "questions"}'
        if has_regions:
            file.source.note("the regions' boxes are not read for captions.", warn=False)
        name_image = _make_image_namer(file)
        if file.source.image_info is None:
            raise InputError(
                f'{file.path} needs image_data.json, which says which photos are also in COCO. '
                'Put it in the same folder, or set image_info.'
            )
        expected = 'an "id" with "regions" or "qas", as in Visual Genome'
        for where, entry in number_entries(file.path, 'entry', file.json):
            with file.source.refusing(where, expected):
                if has_regions:
                    texts = [region['phrase'].strip() for region in entry['regions']]
                else:
                    texts = [f'{qa["question"]} {qa["answer"]}' for qa in entry['qas']]
                # Many phrases repeat, a few are empty, and some photos have none.
                distinct = [text for text in dict.fromkeys(texts) if text]
                for _ in range(len(texts) - len(distinct)):
                    file.source.count('repeated or empty text(s) are left out', where)
                if distinct:
                    image_id = entry['id'] if 'id' in entry else entry['image_id']
                    yield from make_captions(name_image(image_id), distinct, where)


@FORMATS.register_module('gqa')
class Gqa(AnnotationFormat):
    """GQA's `*_questions.json`, read as captions: each question is followed by its answer.

    ```python
    dict(
        type='ImageCaptionDataset',
        data_root='data',
        ann_file='gqa/train_balanced_questions.json',
        data_prefix='vg',
        image_info='vg/image_data.json',
    )
    ```

    The file is a JSON object whose values each have an `imageId`, a `question` and an `answer`. The
    images are named `IMAGE_ID.jpg`. They may be in one folder, or in Visual Genome's `VG_100K/` and
    `VG_100K_2/`.

    Visual Genome's `image_data.json` is needed to recognize held-out images, and to know which of
    those two folders contains each image. If `image_info` is not set, `image_data.json` is looked
    for beside the annotation file, in the image folder and in `../vg`.
    """

    priority = 53
    layout = 'GQA'

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a JSON object whose first value has an `imageId`."""
        first = next(iter(file.json.values()), None) if file.holds_json(dict) else None
        return isinstance(first, dict) and 'imageId' in first

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each question."""
        name_image = _make_image_namer(file)
        expected = 'an "imageId", a "question" and an "answer", as in GQA'
        for key, entry in file.json.items():
            where = f'{file.path}, question {key}'
            with file.source.refusing(where, expected):
                text = f'{entry["question"]} {entry["answer"]}'
                yield Record(name_image(entry['imageId']), text, where)
