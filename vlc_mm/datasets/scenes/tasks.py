"""Generates the scenes' labels for VQA, answer generation, NLVR and classification.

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
_CLASSES = list(product(COLOURS, OUTLINES))


def _select_unique(shapes: list[Shape], *attributes: str) -> list[Shape]:
    """Return the shapes that no other shape equals in all of these attributes."""
    keys = [[getattr(shape, name) for name in attributes] for shape in shapes]
    return [shape for shape, key in zip(shapes, keys, strict=True) if keys.count(key) == 1]


def _make_questions(scenes: list[Scene]) -> Iterator[dict]:
    for image, shapes in scenes:
        for shape in _select_unique(shapes, 'colour'):
            question = f'the {shape.size} {shape.colour} shape'
            yield dict(image=image, question=question, answer=shape.kind, answer_type='kind')
        for shape in _select_unique(shapes, 'size', 'kind'):
            question = f'the {shape.size} {shape.kind}'
            yield dict(image=image, question=question, answer=shape.colour, answer_type='colour')


def _make_open_questions(scenes: list[Scene], random: Random) -> Iterator[dict]:
    """Yield questions with four choices each, as in A-OKVQA."""

    def make_row(image: str, question: str, answer: str, possible: Iterable[str]) -> dict:
        choices = random.sample([other for other in possible if other != answer], 3)
        index = random.randrange(4)
        choices.insert(index, answer)
        row = dict(image=image, question=question, answer=answer)
        return dict(row, choices=choices, correct_choice_idx=index)

    labels = [f'{size} {kind}' for size, kind in product(SIZES, OUTLINES)]
    for image, shapes in scenes:
        for shape in _select_unique(shapes, 'colour'):
            yield make_row(image, f'the {shape.colour} shape', f'{shape.size} {shape.kind}', labels)
        for shape in _select_unique(shapes, 'size', 'kind'):
            yield make_row(image, f'the {shape.size} {shape.kind}', shape.colour, COLOURS)


def _make_statements(scenes: list[Scene], random: Random) -> Iterator[dict]:
    """Yield claims about which of two images hold a colour. Each is as often true as false."""
    for left in scenes * 2:
        right = random.choice(scenes)
        on_left, on_right = ({shape.colour for shape in shapes} for _, shapes in (left, right))
        true_of = {'left': on_left, 'right': on_right, 'left and right': on_left & on_right}
        for sides, colours in true_of.items():
            if colours and len(colours) < len(COLOURS):
                label = random.random() < 0.5
                colour = random.choice([c for c in COLOURS if (c in colours) == label])
                sentence = f'a {colour} shape {sides}'
                yield dict(images=[left[0], right[0]], sentence=sentence, label=label)


def _make_classes(scenes: list[Scene]) -> Iterator[str]:
    """Yield 'IMAGE CLASS' for each scene with one large shape: its colour and kind."""
    for image, shapes in scenes:
        for shape in _select_unique(shapes, 'size'):
            if shape.size == 'large':
                yield f'{image} {_CLASSES.index((shape.colour, shape.kind))}'


def write_tasks(folder: Path, split: str, scenes: list[Scene], random: Random) -> None:
    """Write a split's questions, open questions, statements and classes into `folder`."""
    files = {
        'questions_{}.jsonl': map(json.dumps, _make_questions(scenes)),
        'open_questions_{}.jsonl': map(json.dumps, _make_open_questions(scenes, random)),
        'statements_{}.jsonl': map(json.dumps, _make_statements(scenes, random)),
        'classes_{}.txt': _make_classes(scenes),
    }
    for name, lines in files.items():
        (folder / name.format(split)).write_text(''.join(f'{line}\n' for line in lines))
