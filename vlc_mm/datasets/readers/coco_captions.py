"""COCO's `captions_*.json`, and Karpathy's `dataset_coco.json` and `dataset_flickr30k.json`."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from vlc_mm.datasets.identity import flickr_url
from vlc_mm.datasets.readers.coco import join_coco
from vlc_mm.datasets.readers.records import Caption, expecting
from vlc_mm.datasets.readers.source import AnnotationSource


def read_coco_captions(source: AnnotationSource, path: Path, content: dict) -> Iterator[Caption]:
    source.layout = 'COCO captions'
    for where, annotation, image in join_coco(path, content):
        with expecting(where, "COCO's captions file, such as captions_train2017.json"):
            url = image.get('flickr_url') or image.get('coco_url') or ''
            yield from source.pairs(where, image['file_name'], annotation['caption'], url=url)


def read_karpathy(source: AnnotationSource, path: Path, content: dict) -> Iterator[Caption]:
    source.layout = 'Karpathy'
    from_flickr = content.get('dataset') == 'flickr30k'
    for index, image in enumerate(content['images']):
        where = f'{path}, image {index}'
        with expecting(where, 'a "filename", a "split" and "sentences" with "raw" texts'):
            name = PurePosixPath(image.get('filepath', ''), image['filename'])
            texts = [sentence['raw'] for sentence in image['sentences']]
            url = flickr_url(name.stem) if from_flickr else ''
            yield from source.pairs(where, str(name), texts, url=url, split=image['split'])
