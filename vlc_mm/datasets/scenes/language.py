"""True captions of scenes, and expressions that single out one shape."""

from collections.abc import Callable
from itertools import product
from random import Random

from vlc_mm.datasets.scenes.world import COLOURS, OUTLINES, SIZES, Shape

RELATIONS: dict[str, Callable[[Shape, Shape], bool]] = {
    'left of': lambda a, b: a.gap_to(b, 'left') >= 0,
    'right of': lambda a, b: b.gap_to(a, 'left') >= 0,
    'above': lambda a, b: a.gap_to(b, 'top') >= 0,
    'below': lambda a, b: b.gap_to(a, 'top') >= 0,
}
_OPPOSITES = {'left of': 'right of', 'right of': 'left of', 'above': 'below', 'below': 'above'}
WORDS = (
    *('a', 'the', 'and', 'shape', 'of', 'left', 'right', 'above', 'below'),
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


def expressions(target: Shape, shapes: list[Shape], random: Random) -> list[str]:
    """Up to two expressions that fit `target` alone: one by its looks, one with a relation."""
    descriptions = _descriptions(target, shapes)
    plain = [f'the {text}' for text, rivals in descriptions.items() if not rivals]
    landmarks = [s for s in shapes if [o.colour for o in shapes].count(s.colour) == 1]
    related = [
        f'the {text} {relation} the {landmark.colour} {landmark.kind}'
        for (text, rivals), landmark, relation in product(
            descriptions.items(), landmarks, RELATIONS
        )
        if RELATIONS[relation](target, landmark)
        and all(RELATIONS[_OPPOSITES[relation]](rival, landmark) for rival in rivals)
    ]
    return [random.choice(options) for options in (plain, related) if options]
