"""Writes scenes in COCO's, RefCOCO's and gRefCOCO's own layouts."""

import json
import pickle
from pathlib import Path
from random import Random

from vlc_mm.datasets.scenes import language, tasks, world
from vlc_mm.text.tokenizer import SPECIAL_TOKENS

_CAPTIONS_PER_IMAGE = 3


def _write_json(path: Path, **content: list) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


class _SceneWriter:
    """Saves scenes as COCO's photos, and collects their objects and referring expressions."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.images: list[dict] = []
        self.objects: list[dict] = []
        self.refs: list[dict] = []
        self.set_refs: list[dict] = []

    def add_image(self, shapes: list[world.Shape], random: Random) -> dict:
        """Draw and save a scene, and return its entry for COCO's `images`."""
        name = f'COCO_train2014_{len(self.images):012d}.jpg'
        world.draw(shapes, random).save(self.folder / name, quality=95, subsampling=0)
        image = dict(id=len(self.images), file_name=name, height=world.SIDE, width=world.SIDE)
        self.images.append(image)
        return image

    def add_expressions(self, shapes: list[world.Shape], split: str, random: Random) -> None:
        """Record the objects and referring expressions of the image that was added last."""
        image = self.images[-1]
        # With a generator of their own, these change no other draw.
        sets = language.make_set_expressions(shapes, Random(f'{split} {shapes}'))
        for text, indices in sets.items():
            ann_ids = [len(self.objects) + index for index in indices] or [-1]
            sentences = [dict(raw=text, sent=text, tokens=text.split())]
            ref = dict(ref_id=len(self.set_refs), ann_id=ann_ids, image_id=image['id'], split=split)
            self.set_refs.append(dict(ref, no_target=not indices, sentences=sentences))
        for shape in shapes:
            category = list(world.OUTLINES).index(shape.kind) + 1
            ids = dict(image_id=image['id'], category_id=category)
            if texts := language.make_expressions(shape, shapes, random):
                sentences = [dict(raw=t, sent=t, tokens=t.split()) for t in texts]
                ref = dict(ref_id=len(self.refs), ann_id=len(self.objects), sentences=sentences)
                self.refs.append({**ref, **ids, 'split': split})
            polygon = [round(value, 2) for point in shape.outline for value in point]
            box = [shape.left, shape.top, shape.side, shape.side]
            outline = dict(bbox=box, segmentation=[polygon], colour=shape.colour)
            self.objects.append(dict(id=len(self.objects), **outline, **ids))

    def write_refcoco(self, folder: Path) -> None:
        """Write `instances.json`, `refs(unc).p` and `grefs(unc).json`."""
        categories = [dict(id=number, name=kind) for number, kind in enumerate(world.OUTLINES, 1)]
        content = dict(images=self.images, annotations=self.objects, categories=categories)
        _write_json(folder / 'instances.json', **content)
        (folder / 'refs(unc).p').write_bytes(pickle.dumps(self.refs, protocol=2))
        (folder / 'grefs(unc).json').write_text(json.dumps(self.set_refs))


def write_scenes(
    root: str | Path,
    counts: dict[str, int],
    seed: int = 0,
    grounding_counts: dict[str, int] | None = None,
) -> None:
    """Write a data set of scenes. A split's scenes do not depend on the other splits.

    Args:
        root: Gets `train2014/`, `refcoco/`, `vocab.txt`, and in `annotations/` each split's
            captions and its labels for the other tasks.
        counts: The number of scenes in each split.
        seed: Seeds every random choice.
        grounding_counts: If given, the referring expressions are about this many further scenes
            instead, in which most shapes share their colour with another.
    """
    root = Path(root)
    (root / 'train2014').mkdir(parents=True, exist_ok=True)
    (root / 'vocab.txt').write_text('\n'.join((*SPECIAL_TOKENS, *language.WORDS)) + '\n')
    writer = _SceneWriter(root / 'train2014')
    for split, count in counts.items():
        random = Random(f'{seed} {split}')
        first_image = len(writer.images)
        captions: list[dict] = []
        scenes: list[tasks.Scene] = []
        for _ in range(count):
            shapes = world.make_scene(random)
            image = writer.add_image(shapes, random)
            scenes.append((image['file_name'], shapes))
            for _ in range(_CAPTIONS_PER_IMAGE):
                text = language.make_caption(shapes, random)
                captions.append(dict(id=len(captions), image_id=image['id'], caption=text))
            if grounding_counts is None:
                writer.add_expressions(shapes, split, random)
        captions_file = root / 'annotations' / f'captions_{split}.json'
        _write_json(captions_file, images=writer.images[first_image:], annotations=captions)
        tasks.write_tasks(captions_file.parent, split, scenes, random)
    for split, count in (grounding_counts or {}).items():
        random = Random(f'{seed} {split} grounding')
        for _ in range(count):
            shapes = world.make_two_colour_scene(random)
            writer.add_image(shapes, random)
            writer.add_expressions(shapes, split, random)
    writer.write_refcoco(root / 'refcoco')
