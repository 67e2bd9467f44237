"""COCO's `captions_*.json`."""

from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.readers.coco import read_coco
from vlc_mm.datasets.readers.records import Caption, checked_image, checked_text, expecting


def read_coco_captions(path: Path) -> Iterator[Caption]:
    for where, annotation, image in read_coco(path):
        with expecting(where, "COCO's captions file, such as captions_train2017.json"):
            text = checked_text(annotation['caption'], where).strip()
            caption = Caption(checked_image(image['file_name'], where), text)
        yield caption
