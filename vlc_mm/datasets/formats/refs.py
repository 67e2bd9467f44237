"""The official layout of RefCOCO and gRefCOCO: a list of references beside `instances.json`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.annotations import fields
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.coco import get_image_size, index_images, join_coco, unite_masks
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.errors import InputError

_LAYOUT = 'a list of refs, each with "ann_id", "split" and "sentences"'
_NO_TARGET = -1


class _Instances:
    """The objects and the photos in `instances.json`."""

    def __init__(self, path: Path) -> None:
        content = read_json(path)
        self.path, self.images = path, index_images(path, content)
        self.objects: dict[object, list[dict]] = {}
        for _, annotation, _ in join_coco(path, content):
            self.objects.setdefault(annotation.get('id'), []).append(annotation)

    def find_object(self, ann_id: object, where: str) -> dict:
        """Return the one annotation that has this id."""
        found = self.objects.get(ann_id, [])
        if not found or any(other != found[0] for other in found):
            problem = 'belongs to several annotations' if found else 'is not'
            raise InputError(
                f'{where}: its ann_id {ann_id!r} {problem} in {self.path}. '
                'Use the instances.json that came with this file.'
            )
        return found[0]

    def make_record(self, ref: dict, where: str) -> Record:
        """Return what the records of a reference's sentences share."""
        ids = ref['ann_id'] if isinstance(ref['ann_id'], list) else [ref['ann_id']]
        objects = [self.find_object(ann_id, where) for ann_id in ids if ann_id != _NO_TARGET]
        # A reference's own `file_name` has a suffix that the photo's lacks.
        photos = {annotation['image_id'] for annotation in objects} or {ref['image_id']}
        if len(photos) > 1 or not photos <= self.images.keys():
            raise InputError(
                f'{where} does not lead to one photo of {self.path}, but to the image_id(s) '
                f'{sorted(photos)}. Use the instances.json that came with this file.'
            )
        image = self.images[photos.pop()]
        record = Record(image['file_name'], '', where, ref['split'], box_format='xywh')
        record.size = get_image_size(image)
        record.boxes = [fields.parse_box(annotation['bbox'], where) for annotation in objects]
        masks = [fields.check_segmentation(a.get('segmentation'), where) for a in objects]
        record.segmentation = unite_masks(masks)
        return record


@FORMATS.register_module('refs')
class Refs(AnnotationFormat):
    """The official files of RefCOCO, RefCOCO+, RefCOCOg and gRefCOCO.

    Set `ann_file` to `refs(unc).p`, `refs(umd).p`, `grefs(unc).json` or `grefs(unc).p`. The
    `instances.json` from the same download must be beside it. The images are COCO's `train2014`.

    ```python
    dict(
        type='GroundingDataset',
        data_root='data/coco',
        ann_file='grefcoco/grefs(unc).json',
        data_prefix='train2014',
        split='train',
    )
    ```

    One file contains all the splits, so choose among `train`, `val`, `testA`, `testB` and, for
    RefCOCOg, `test`. For the three RefCOCO variants, prefer `RefCOCOGrounding`. It finds these
    files for you, and keeps the test images of each variant out of the training set.

    The file lists references. Each has a `split`, some `sentences`, and an `ann_id` that points to
    an object in `instances.json`, which gives the box and the mask. In gRefCOCO, `ann_id` lists any
    number of objects, and -1 means none. Each sentence becomes one sample. Its text is the
    normalized `sent`, or else `raw`.

    Pickles are loaded with an allow-list of types, so they cannot run code.
    """

    tasks = ('grounding',)
    suffixes = ('.p',)
    priority = 44

    def matches(self, file: AnnotationFile) -> bool:
        """Accept a pickle, or a JSON list of references."""
        has_refs = {'ann_id', 'sentences'} <= file.keys and 'bbox' not in file.keys
        return super().matches(file) or (has_refs and file.head.startswith('['))

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each sentence, in every split."""
        instances = _Instances(file.path.with_name('instances.json'))
        refs = file.json if file.suffix == '.json' else load_pickle(file.path)
        if not isinstance(refs, list):
            raise InputError(f'{file.path} holds a {type(refs).__name__}. Expected {_LAYOUT}.')
        for where, ref in fields.number_entries(file.path, 'ref', refs):
            with file.source.reporting(where, _LAYOUT):
                shared = instances.make_record(ref, where)
                if not ref['sentences']:  # gRefCOCO has some.
                    file.source.count('ref(s) have no sentence, and are left out', where)
                for sentence in ref['sentences']:
                    yield replace(shared, text=sentence.get('sent') or sentence.get('raw'))
