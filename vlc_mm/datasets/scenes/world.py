"""Generates and draws scenes: a few coloured shapes on a grey square of `SIDE` pixels."""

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
# The range of a shape's side, in pixels.
SIZES = {'small': (15, 17), 'large': (24, 27)}
_CIRCLE_ANGLES = [step * math.pi / 10 for step in range(20)]
# Outlines in a unit square.
OUTLINES: dict[str, list[tuple[float, float]]] = {
    'square': [(0, 0), (1, 0), (1, 1), (0, 1)],
    'circle': [(0.5 + math.cos(angle) / 2, 0.5 + math.sin(angle) / 2) for angle in _CIRCLE_ANGLES],
    'triangle': [(0.5, 0), (1, 1), (0, 1)],
}
_GAP = 2
_OVERSAMPLING = 4


@dataclass(frozen=True)
class Shape:
    """One shape of a scene.

    Attributes:
        kind: A key of `OUTLINES`.
        colour: A key of `COLOURS`.
        size: A key of `SIZES`.
        left: The x of its bounding square, in pixels.
        top: The y of that square.
        side: The side of that square.
    """

    kind: str
    colour: str
    size: str
    left: int
    top: int
    side: int

    @property
    def name(self) -> str:
        """Its colour and kind, such as 'red circle'."""
        return f'{self.colour} {self.kind}'

    @property
    def outline(self) -> list[tuple[float, float]]:
        """The polygon's (x, y) points, in the scene's pixels."""
        corners = OUTLINES[self.kind]
        return [(self.left + x * self.side, self.top + y * self.side) for x, y in corners]

    def gap_to(self, other: 'Shape', axis: str) -> int:
        """Return the pixels from its far edge to the other's near edge, along 'left' or 'top'."""
        return getattr(other, axis) - getattr(self, axis) - self.side

    def is_clear_of(self, other: 'Shape') -> bool:
        """Return whether the two bounding squares have a gap between them."""
        pairs = ((self, other), (other, self))
        return any(a.gap_to(b, axis) >= _GAP for a, b in pairs for axis in ('left', 'top'))


def _place_shapes(colours: Sequence[str | None], random: Random) -> list[Shape]:
    """Return random shapes of these colours that do not touch. None stands for any colour."""
    while True:
        shapes: list[Shape] = []
        for colour in colours:
            size = random.choice(list(SIZES))
            kind = random.choice(list(OUTLINES))
            colour = colour or random.choice(list(COLOURS))
            side = random.randint(*SIZES[size])
            for _ in range(20):
                left, top = random.randint(0, SIDE - side), random.randint(0, SIDE - side)
                shape = Shape(kind, colour, size, left, top, side)
                if all(shape.is_clear_of(other) for other in shapes):
                    shapes.append(shape)
                    break
        if len(shapes) == len(colours):
            return shapes


def make_scene(random: Random) -> list[Shape]:
    """Return two to four shapes of any colours."""
    return _place_shapes([None] * random.randint(2, 4), random)


def make_two_colour_scene(random: Random) -> list[Shape]:
    """Return three or four shapes in two colours, so that a colour seldom singles one out."""
    first, second = random.sample(list(COLOURS), 2)
    counts = random.choice([(2, 1), (3, 1), (2, 2)])
    colours = [first] * counts[0] + [second] * counts[1]
    return _place_shapes(random.sample(colours, len(colours)), random)


def draw(shapes: list[Shape], random: Random) -> Image.Image:
    """Render a scene as an antialiased RGB image, with a random background and colour jitter."""
    grey = random.randint(20, 50)
    image = Image.new('RGB', (SIDE * _OVERSAMPLING,) * 2, (grey, grey, grey))
    canvas = ImageDraw.Draw(image)
    for shape in shapes:
        fill = tuple(value + random.randint(-12, 12) for value in COLOURS[shape.colour])
        canvas.polygon([(x * _OVERSAMPLING, y * _OVERSAMPLING) for x, y in shape.outline], fill)
    return image.reduce(_OVERSAMPLING)
