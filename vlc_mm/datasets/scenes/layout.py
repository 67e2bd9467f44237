"""Writes scenes in COCO's and RefCOCO's own layouts."""

import json
import pickle
from pathlib import Path
from random import Random

from vlc_mm.datasets.scenes import language, tasks, world
from vlc_mm.text.tokenizer import SPECIAL_TOKENS

_CAPTIONS_AN_IMAGE = 3


def _write_json(path: Path, **content: list) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_scenes(root: str | Path, counts: dict[str, int], seed: int = 0) -> None:
    """Write `counts[split]` scenes for each split. A split's scenes do not depend on the others.

    `root` gets `train2014/`, `refcoco/`, `vocab.txt`, and in `annotations/` each split's captions
    and its labels for the other tasks.
    """
    root = Path(root)
    (root / 'train2014').mkdir(parents=True, exist_ok=True)
    (root / 'vocab.txt').write_text('\n'.join((*SPECIAL_TOKENS, *language.WORDS)) + '\n')
    images: list[dict] = []
    objects: list[dict] = []
    refs: list[dict] = []
    for split, count in counts.items():
        random, first_image = Random(f'{seed} {split}'), len(images)
        captions: list[dict] = []
        scenes: list[tasks.Scene] = []
        for image_id in range(first_image, first_image + count):
            shapes = world.random_scene(random)
            name = f'COCO_train2014_{image_id:012d}.jpg'
            world.draw(shapes, random).save(root / 'train2014' / name, quality=95, subsampling=0)
            images.append(dict(id=image_id, file_name=name, height=world.SIDE, width=world.SIDE))
            scenes.append((name, shapes))
            for _ in range(_CAPTIONS_AN_IMAGE):
                text = language.caption(shapes, random)
                captions.append(dict(id=len(captions), image_id=image_id, caption=text))
            for shape in shapes:
                ids = dict(image_id=image_id, category_id=[*world.OUTLINES].index(shape.kind) + 1)
                if texts := language.expressions(shape, shapes, random):
                    sentences = [dict(raw=t, sent=t, tokens=t.split()) for t in texts]
                    ref = dict(ref_id=len(refs), ann_id=len(objects), sentences=sentences)
                    refs.append({**ref, **ids, 'split': split})
                polygon = [round(value, 2) for point in shape.outline for value in point]
                box = [shape.left, shape.top, shape.side, shape.side]
                objects.append(dict(id=len(objects), bbox=box, segmentation=[polygon], **ids))
        captions_file = root / 'annotations' / f'captions_{split}.json'
        _write_json(captions_file, images=images[first_image:], annotations=captions)
        tasks.write_tasks(captions_file.parent, split, scenes, random)
    categories = [dict(id=number, name=kind) for number, kind in enumerate(world.OUTLINES, 1)]
    instances = root / 'refcoco' / 'instances.json'
    _write_json(instances, images=images, annotations=objects, categories=categories)
    (root / 'refcoco' / 'refs(unc).p').write_bytes(pickle.dumps(refs, protocol=2))
