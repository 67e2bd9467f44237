"""Generates true captions of scenes, and referring expressions for one shape, several or none."""

from collections.abc import Iterator
from itertools import product
from random import Random

from vlc_mm.datasets.scenes.world import COLOURS, OUTLINES, SIZES, Shape

# The direction in which each relation points, and the axis and sign of each direction.
_RELATIONS = {'left of': 'left', 'right of': 'right', 'above': 'top', 'below': 'bottom'}
_DIRECTIONS = {'left': ('left', -1), 'right': ('left', 1), 'top': ('top', -1), 'bottom': ('top', 1)}
_CLEAR_DISTANCE = 12
_BASE_WORDS = ('a', 'the', 'and', 'shape', 'of', 'left', 'right', 'above', 'below', 'top', 'bottom')
WORDS = (*_BASE_WORDS, *COLOURS, *SIZES, *OUTLINES)


def _holds(shape: Shape, relation: str, other: Shape) -> bool:
    """Return whether `shape` lies wholly left of, right of, above or below `other`."""
    axis, sign = _DIRECTIONS[_RELATIONS[relation]]
    return (shape.gap_to(other, axis) if sign < 0 else other.gap_to(shape, axis)) >= 0


def make_caption(shapes: list[Shape], random: Random) -> str:
    """Return a random caption that names every shape, and says how two of them are placed."""
    first, second, *rest = random.sample(shapes, len(shapes))
    relation = random.choice([name for name in _RELATIONS if _holds(first, name, second)])
    others = ''.join(f' and {shape.name}' for shape in rest)
    return f'{first.size} {first.name} {relation} {second.name}{others}'


def _describe(target: Shape, shapes: list[Shape]) -> dict[str, list[Shape]]:
    """Map each noun phrase that names the target's colour to the other shapes that it also fits."""
    alike = [shape for shape in shapes if shape is not target and shape.colour == target.colour]
    descriptions = {}
    for size, kind in product((None, target.size), (None, target.kind)):
        text = ' '.join(filter(None, (size, target.colour, kind or 'shape')))
        descriptions[text] = [s for s in alike if size in (None, s.size) and kind in (None, s.kind)]
    return descriptions


def _is_further(shape: Shape, direction: str, other: Shape) -> bool:
    """Return whether the centre of `shape` lies clearly further in `direction` than `other`'s."""
    axis, sign = _DIRECTIONS[direction]
    distance = getattr(shape, axis) - getattr(other, axis) + (shape.side - other.side) / 2
    return sign * distance >= _CLEAR_DISTANCE


def _locate(
    target: Shape, text: str, distractors: list[Shape], shapes: list[Shape]
) -> Iterator[str]:
    """Yield expressions that tell `target` from its `distractors`, by order or by a landmark."""
    for direction in _DIRECTIONS:
        if all(_is_further(target, direction, other) for other in distractors):
            yield f'the {direction} {text}'
    names = [shape.name for shape in shapes]
    for landmark, (relation, direction) in product(shapes, _RELATIONS.items()):
        is_unique = names.count(landmark.name) == 1 and landmark.colour != target.colour
        divides = all(_is_further(landmark, direction, other) for other in distractors)
        if is_unique and _holds(target, relation, landmark) and divides:
            yield f'the {text} {relation} the {landmark.name}'


def make_expressions(target: Shape, shapes: list[Shape], random: Random) -> list[str]:
    """Return up to two expressions that fit `target` alone.

    One is by its appearance. The other is by its position, without which it would fit another too.
    """
    by_appearance: list[str] = []
    by_position: list[str] = []
    for text, distractors in _describe(target, shapes).items():
        if distractors:
            by_position += _locate(target, text, distractors, shapes)
        else:
            by_appearance.append(f'the {text}')
    return [random.choice(options) for options in (by_appearance, by_position) if options]


def make_set_expressions(shapes: list[Shape], random: Random) -> dict[str, list[int]]:
    """Return an expression that fits no shape, one that fits one, and one that fits several.

    Each comes with the indices of its shapes, and is left out if the scene allows none. Half of
    those that fit nothing name a colour that is there, so that the other words matter.
    """
    colours = {shape.colour for shape in shapes}
    names_present_colour = random.random() < 0.5
    by_count: list[list[tuple[str, list[int]]]] = [[], [], []]
    for size, colour, kind in product((None, *SIZES), (None, *COLOURS), (None, *OUTLINES)):
        fitting = [
            index
            for index, s in enumerate(shapes)
            if size in (None, s.size) and colour in (None, s.colour) and kind in (None, s.kind)
        ]
        if (colour or kind) and (fitting or (colour in colours) == names_present_colour):
            text = ' '.join(filter(None, (size, colour, kind or 'shape')))
            by_count[min(len(fitting), 2)].append((text, fitting))
    return dict(random.choice(options) for options in by_count if options)
