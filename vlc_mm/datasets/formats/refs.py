"""RefCOCO's official layout: a Python 2 pickle, `refs(*).p`, beside `instances.json`."""

from collections.abc import Iterator

from vlc_mm.compat.pickles import load_pickle
from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.coco import get_image_size, join_coco
from vlc_mm.datasets.annotations.fields import check_box, expecting, number_entries
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.errors import InputError

_LAYOUT = 'a list of refs, each with "ann_id", "split" and "sentences"'


@FORMATS.register_module('refs')
class Refs(AnnotationFormat):
    """A list of references, each of which points to an object in `instances.json`."""

    tasks = ('grounding',)
    suffixes = ('.p',)

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a record for each sentence, in every split."""
        instances = file.path.with_name('instances.json')
        joined = join_coco(instances, read_json(instances))
        objects = {annotation.get('id'): (annotation, image) for _, annotation, image in joined}
        refs = load_pickle(file.path)
        if not isinstance(refs, list):
            raise InputError(f'{file.path} holds a {type(refs).__name__}. Expected {_LAYOUT}.')
        for where, ref in number_entries(file.path, 'ref', refs):
            with expecting(where, _LAYOUT):
                if ref['ann_id'] not in objects:
                    raise InputError(
                        f'{where}: its ann_id {ref["ann_id"]} is not in {instances}. '
                        'Use the instances.json that came with this file.'
                    )
                annotation, image = objects[ref['ann_id']]
                for sentence in ref['sentences']:
                    text = sentence.get('sent') or sentence.get('raw')
                    record = Record(image['file_name'], text, where, split=ref['split'])
                    record.box = check_box(annotation['bbox'], where)
                    record.size = get_image_size(image)
                    record.segmentation = annotation.get('segmentation')
                    yield record
