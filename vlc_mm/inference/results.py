"""What a prediction returns. Each result prints as a line, and has `to_dict` and `draw`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from PIL import Image

from vlc_mm.evaluation.masks import encode_mask
from vlc_mm.inference.queries import ImageInput, Query, name_of, read_photo
from vlc_mm.ops.zoom import LazyMask
from vlc_mm.visualization.grounding import heat_panel
from vlc_mm.visualization.overlays import fitted, with_outlines
from vlc_mm.visualization.sheets import Panel, in_rows, sheet

_MOST_DRAWN = 50


def shown(photo: ImageInput) -> np.ndarray:
    return fitted(read_photo(photo)[..., ::-1])


@dataclass(frozen=True, kw_only=True)
class Result:
    """`cut_to` is the part of `text` that was read, where it is too long. `id` is a manifest's."""

    image: ImageInput = field(repr=False, compare=False)
    text: str | None
    score: float
    cut_to: str | None = None
    id: Any = None
    right: ImageInput | None = field(default=None, repr=False, compare=False)

    def _found(self) -> dict[str, Any]:
        return {}

    @property
    def summary(self) -> str:
        return f'score {self.score:.3f}'

    def _names(self) -> dict[str, str]:
        if self.right is None:
            return {'image': name_of(self.image)}
        return {'left': name_of(self.image), 'right': name_of(self.right)}

    def panels(self) -> list[Panel]:
        return [Panel(shown(self.image), self.summary)]

    def to_dict(self) -> dict[str, Any]:
        inputs = dict(id=self.id, **self._names(), text=self.text, cut_to=self.cut_to)
        given = {key: value for key, value in inputs.items() if value is not None}
        return {**given, **self._found(), 'score': self.score}

    def __str__(self) -> str:
        text = [repr(self.text)] if self.text else []
        return '  '.join([*self._names().values(), *text, self.summary])

    def draw(self) -> Image.Image:
        title = self.cut_to or self.text or ''
        if self.right is None:
            return sheet([self.panels()], title)
        panels = [Panel(shown(self.image), 'left'), Panel(shown(self.right), 'right')]
        return sheet([panels], f'{title}\n{self.summary}')


@dataclass(frozen=True, kw_only=True)
class Prediction(Result):
    """The result of a task that has no result class of its own.

    Attributes:
        outputs: What the task's `spec.outputs` returned. If that has no score, `score` is NaN.
    """

    outputs: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the inputs and the `outputs`."""
        inputs = {key: value for key, value in super().to_dict().items() if key != 'score'}
        return inputs | self.outputs

    @property
    def summary(self) -> str:
        """Each output's name and value."""
        return '  '.join(
            f'{name} {value:.3f}' if isinstance(value, float) else f'{name} {value}'
            for name, value in self.outputs.items()
        )


@dataclass(frozen=True, kw_only=True)
class Grounding(Result):
    """`box` is xyxy in the photo's pixels, `score` the greatest cosine of `affinity`."""

    box: tuple[float, ...]
    affinity: np.ndarray = field(repr=False, compare=False)
    # As bitmaps, a folder's masks would fill the memory.
    recipe: LazyMask = field(repr=False, compare=False)

    @property
    def mask(self) -> np.ndarray:
        """Booleans `(height, width)`."""
        return self.recipe.mask()[0].numpy()

    @property
    def encoded_mask(self) -> dict:
        """COCO's run-length encoding."""
        return encode_mask(self.mask)

    def _found(self) -> dict[str, Any]:
        return {'box': list(self.box)}

    @property
    def summary(self) -> str:
        return f'box [{", ".join(f"{edge:.0f}" for edge in self.box)}]  {super().summary}'

    def panels(self) -> list[Panel]:
        photo, (height, width) = shown(self.image), self.recipe.size
        box = np.array(self.box) / [width, height, width, height]
        outlined = Panel(with_outlines(photo, [box], self.mask), self.summary)
        return [outlined, heat_panel(photo, self.affinity)]


@dataclass(frozen=True, kw_only=True)
class Answer(Result):
    answer: str

    def _found(self) -> dict[str, Any]:
        return {'answer': self.answer}

    @property
    def summary(self) -> str:
        return f'{self.answer}  {super().summary}'


@dataclass(frozen=True, kw_only=True)
class Caption(Result):
    """`score` is the caption's probability."""

    caption: str

    def _found(self) -> dict[str, Any]:
        return {'caption': self.caption}

    @property
    def summary(self) -> str:
        return self.caption


@dataclass(frozen=True, kw_only=True)
class NLVRResult(Result):
    """`image` is the left one. `score` is the probability that the sentence is true."""

    answer: bool

    def _found(self) -> dict[str, Any]:
        return {'answer': self.answer}

    @property
    def summary(self) -> str:
        return f'{str(self.answer).lower()}  {super().summary}'


@dataclass(frozen=True, kw_only=True)
class Match(Result):
    """`rank` starts at 1. `score` is a logit."""

    rank: int

    def _found(self) -> dict[str, Any]:
        return {'rank': self.rank}

    def __str__(self) -> str:
        return f'{self.rank:>3}  {self.score:8.3f}  {name_of(self.image)}'


_RESULT_CLASSES = dict(ground=Grounding, ask=Answer, caption=Caption, compare=NLVRResult)


def make_result(command: str, query: Query, cut_to: str | None, outputs: dict[str, Any]) -> Result:
    """Join a query and a task's `outputs` in the result class of its `spec.command`."""
    inputs: dict[str, Any] = dict(zip(('image', 'right'), query.images, strict=False))
    inputs.update(text=query.text, cut_to=cut_to, id=query.id)
    if result_class := _RESULT_CLASSES.get(command):
        # A user's subclass of a task may predict more than the result class has fields for.
        names = outputs.keys() & {attribute.name for attribute in fields(result_class)}
        return result_class(**{name: outputs[name] for name in names} | inputs)
    return Prediction(**inputs, score=outputs.get('score', math.nan), outputs=outputs)


def draw_matches(matches: Sequence[Match]) -> Image.Image:
    panels = [
        Panel(shown(m.image), f'{m.rank}. {os.path.basename(name_of(m.image))}\n{m.summary}')
        for m in matches[:_MOST_DRAWN]
    ]
    return sheet(in_rows(panels, 5), matches[0].text or '')
