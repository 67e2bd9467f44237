"""Labels on the scenes for VQA, answer generation, NLVR and classification.

They use only the words of the captions. A question describes one shape, and its answer is what
the description leaves out.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from random import Random

from vlc_mm.datasets.scenes.world import COLOURS, OUTLINES, SIZES, Shape

Scene = tuple[str, list[Shape]]
_CLASSES = [*product(COLOURS, OUTLINES)]


def _singled_out(shapes: list[Shape], *attributes: str) -> list[Shape]:
    looks = [[getattr(shape, name) for name in attributes] for shape in shapes]
    return [shape for shape, own in zip(shapes, looks, strict=True) if looks.count(own) == 1]


def _questions(scenes: list[Scene]) -> Iterator[dict]:
    for image, shapes in scenes:
        for shape in _singled_out(shapes, 'colour'):
            question = f'the {shape.size} {shape.colour} shape'
            yield dict(image=image, question=question, answer=shape.kind, answer_type='kind')
        for shape in _singled_out(shapes, 'size', 'kind'):
            question = f'the {shape.size} {shape.kind}'
            yield dict(image=image, question=question, answer=shape.colour, answer_type='colour')


def _open_questions(scenes: list[Scene], random: Random) -> Iterator[dict]:
    def asked(image: str, question: str, answer: str, possible: Iterable[str]) -> dict:
        choices = random.sample([other for other in possible if other != answer], 3)
        choices.insert(right := random.randrange(4), answer)
        row = dict(image=image, question=question, answer=answer)
        return dict(row, choices=choices, correct_choice_idx=right)

    looks = [f'{size} {kind}' for size, kind in product(SIZES, OUTLINES)]
    for image, shapes in scenes:
        for shape in _singled_out(shapes, 'colour'):
            yield asked(image, f'the {shape.colour} shape', f'{shape.size} {shape.kind}', looks)
        for shape in _singled_out(shapes, 'size', 'kind'):
            yield asked(image, f'the {shape.size} {shape.kind}', shape.colour, COLOURS)


def _statements(scenes: list[Scene], random: Random) -> Iterator[dict]:
    """Each says which of two images hold a colour. Every wording is as often true as false."""
    for left in scenes * 2:
        right = random.choice(scenes)
        on_left, on_right = ({shape.colour for shape in shapes} for _, shapes in (left, right))
        true_of = {'left': on_left, 'right': on_right, 'left and right': on_left & on_right}
        for place, colours in true_of.items():
            if colours and len(colours) < len(COLOURS):
                label = random.random() < 0.5
                colour = random.choice([c for c in COLOURS if (c in colours) == label])
                sentence = f'a {colour} shape {place}'
                yield dict(images=[left[0], right[0]], sentence=sentence, label=label)


def _classes(scenes: list[Scene]) -> Iterator[str]:
    """The colour and kind of a scene's large shape, where it has just one."""
    for image, shapes in scenes:
        for shape in _singled_out(shapes, 'size'):
            if shape.size == 'large':
                yield f'{image} {_CLASSES.index((shape.colour, shape.kind))}'


def write_tasks(folder: Path, split: str, scenes: list[Scene], random: Random) -> None:
    files = {
        'questions_{}.jsonl': map(json.dumps, _questions(scenes)),
        'open_questions_{}.jsonl': map(json.dumps, _open_questions(scenes, random)),
        'statements_{}.jsonl': map(json.dumps, _statements(scenes, random)),
        'classes_{}.txt': _classes(scenes),
    }
    for name, lines in files.items():
        (folder / name.format(split)).write_text(''.join(f'{line}\n' for line in lines))
