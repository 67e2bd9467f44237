"""Scenes, and how they are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

SIDE = 64
COLOURS = {
    'red': (225, 45, 45),
    'green': (45, 190, 65),
    'blue': (55, 90, 240),
    'yellow': (240, 220, 50),
    'purple': (185, 65, 215),
    'orange': (240, 135, 30),
    'cyan': (60, 215, 225),
    'white': (240, 240, 240),
}
SIZES = {'small': (15, 17), 'large': (24, 27)}
# Outlines in a unit square.
OUTLINES: dict[str, list[tuple[float, float]]] = {
    'square': [(0, 0), (1, 0), (1, 1), (0, 1)],
    'circle': [
        (0.5 + math.cos(step * math.pi / 10) / 2, 0.5 + math.sin(step * math.pi / 10) / 2)
        for step in range(20)
    ],
    'triangle': [(0.5, 0), (1, 1), (0, 1)],
}
_GAP = 2
_OVERSAMPLING = 4


@dataclass(frozen=True)
class Shape:
    kind: str
    colour: str
    size: str
    left: int
    top: int
    side: int

    @property
    def outline(self) -> list[tuple[float, float]]:
        return [
            (self.left + x * self.side, self.top + y * self.side) for x, y in OUTLINES[self.kind]
        ]

    def gap_to(self, other: 'Shape', axis: str) -> int:
        """Pixels from this shape's far edge to the other's near edge, along 'left' or 'top'."""
        return getattr(other, axis) - getattr(self, axis) - self.side

    def is_clear_of(self, other: 'Shape') -> bool:
        pairs = ((self, other), (other, self))
        return any(a.gap_to(b, axis) >= _GAP for a, b in pairs for axis in ('left', 'top'))


def _placed(colours: Sequence[str | None], random: Random) -> list[Shape]:
    """Shapes that do not touch, of these colours. None stands for any colour."""
    while True:
        shapes: list[Shape] = []
        for colour in colours:
            size = random.choice([*SIZES])
            looks = random.choice([*OUTLINES]), colour or random.choice([*COLOURS]), size
            side = random.randint(*SIZES[size])
            for _ in range(20):
                left, top = random.randint(0, SIDE - side), random.randint(0, SIDE - side)
                shape = Shape(*looks, left, top, side)
                if all(shape.is_clear_of(other) for other in shapes):
                    shapes.append(shape)
                    break
        if len(shapes) == len(colours):
            return shapes


def random_scene(random: Random) -> list[Shape]:
    """Two to four shapes of any colours."""
    return _placed([None] * random.randint(2, 4), random)


def two_colour_scene(random: Random) -> list[Shape]:
    """Three or four shapes in two colours, so that a colour alone seldom singles one out."""
    first, second = random.sample([*COLOURS], 2)
    counts = random.choice([(2, 1), (3, 1), (2, 2)])
    colours = [first] * counts[0] + [second] * counts[1]
    return _placed(random.sample(colours, len(colours)), random)


def draw(shapes: list[Shape], random: Random) -> Image.Image:
    grey = random.randint(20, 50)
    image = Image.new('RGB', (SIDE * _OVERSAMPLING,) * 2, (grey, grey, grey))
    canvas = ImageDraw.Draw(image)
    for shape in shapes:
        fill = tuple(value + random.randint(-12, 12) for value in COLOURS[shape.colour])
        canvas.polygon([(x * _OVERSAMPLING, y * _OVERSAMPLING) for x, y in shape.outline], fill)
    return image.reduce(_OVERSAMPLING)
