"""True captions of scenes, and expressions that single out one shape."""

from collections.abc import Callable, Iterator
from itertools import product
from random import Random

from vlc_mm.datasets.scenes.world import COLOURS, OUTLINES, SIZES, Shape

RELATIONS: dict[str, Callable[[Shape, Shape], bool]] = {
    'left of': lambda a, b: a.gap_to(b, 'left') >= 0,
    'right of': lambda a, b: b.gap_to(a, 'left') >= 0,
    'above': lambda a, b: a.gap_to(b, 'top') >= 0,
    'below': lambda a, b: b.gap_to(a, 'top') >= 0,
}
_TOWARDS = {'left of': 'left', 'right of': 'right', 'above': 'top', 'below': 'bottom'}
_DIRECTIONS = {'left': ('left', -1), 'right': ('left', 1), 'top': ('top', -1), 'bottom': ('top', 1)}
_CLEAR_DISTANCE = 12
WORDS = (
    *('a', 'the', 'and', 'shape', 'of', 'left', 'right', 'above', 'below', 'top', 'bottom'),
    *COLOURS,
    *SIZES,
    *OUTLINES,
)


def _name(shape: Shape) -> str:
    return f'{shape.size} {shape.colour} {shape.kind}'


def caption(shapes: list[Shape], random: Random) -> str:
    first, second, *rest = random.sample(shapes, len(shapes))
    relation = random.choice([name for name, holds in RELATIONS.items() if holds(first, second)])
    others = ''.join(f' and {shape.colour} {shape.kind}' for shape in rest)
    return f'{_name(first)} {relation} {second.colour} {second.kind}{others}'


def _descriptions(target: Shape, shapes: list[Shape]) -> dict[str, list[Shape]]:
    """Each noun phrase with the target's colour, and the other shapes that it also fits."""
    descriptions = {}
    for size, kind in product((None, target.size), (None, target.kind)):
        text = ' '.join(filter(None, (size, target.colour, kind or 'shape')))
        descriptions[text] = [
            other
            for other in shapes
            if other is not target
            and other.colour == target.colour
            and size in (None, other.size)
            and kind in (None, other.kind)
        ]
    return descriptions


def _is_further(shape: Shape, direction: str, other: Shape) -> bool:
    """Whether the centre of `shape` lies clearly further in `direction` than that of `other`."""
    axis, sign = _DIRECTIONS[direction]
    distance = getattr(shape, axis) - getattr(other, axis) + (shape.side - other.side) / 2
    return sign * distance >= _CLEAR_DISTANCE


def _by_place(target: Shape, text: str, rivals: list[Shape], shapes: list[Shape]) -> Iterator[str]:
    """Expressions that tell `target` from its `rivals`: by their order, or by a landmark."""
    for direction in _DIRECTIONS:
        if all(_is_further(target, direction, rival) for rival in rivals):
            yield f'the {direction} {text}'
    names = [f'{shape.colour} {shape.kind}' for shape in shapes]
    for (landmark, name), (relation, holds) in product(
        zip(shapes, names, strict=True), RELATIONS.items()
    ):
        is_unique = names.count(name) == 1 and landmark.colour != target.colour
        divides = all(_is_further(landmark, _TOWARDS[relation], rival) for rival in rivals)
        if is_unique and holds(target, landmark) and divides:
            yield f'the {text} {relation} the {name}'


def expressions(target: Shape, shapes: list[Shape], random: Random) -> list[str]:
    """Up to two expressions that fit `target` alone.

    One is by its looks. The other is by its place, without which it would fit another shape too.
    """
    descriptions = _descriptions(target, shapes)
    by_looks = [f'the {text}' for text, rivals in descriptions.items() if not rivals]
    by_place = [
        expression
        for text, rivals in descriptions.items()
        if rivals
        for expression in _by_place(target, text, rivals, shapes)
    ]
    return [random.choice(options) for options in (by_looks, by_place) if options]
