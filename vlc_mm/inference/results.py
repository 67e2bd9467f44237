"""The classes of what `Predictor` returns. Each prints as a line, and has `to_dict` and `draw`."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image

from vlc_mm.evaluation.masks import encode_mask
from vlc_mm.inference.objects import AbsenceNotice
from vlc_mm.inference.queries import ImageInput, Query, get_image_name, load_photo
from vlc_mm.ops.decoding import ACTIVATIONS
from vlc_mm.ops.instances import decode_instance_masks
from vlc_mm.ops.zoom import LazyMask
from vlc_mm.visualization.grounding import make_heat_map_panel
from vlc_mm.visualization.overlays import COSINE_RANGE, draw_boxes, resize_for_display
from vlc_mm.visualization.sheets import Panel, render_sheet, split_into_rows

_MAX_DRAWN_MATCHES = 50

Box = tuple[float, ...]


def _format_box(box: Box) -> str:
    return f'[{", ".join(f"{edge:.0f}" for edge in box)}]'


def _read_for_display(image: ImageInput) -> np.ndarray:
    return resize_for_display(load_photo(image).pixels[..., ::-1])


@dataclass(frozen=True, kw_only=True)
class Result:
    """The base class of the results. Each subclass adds the prediction of its task.

    Attributes:
        image: The input image, or the left image of a pair.
        text: The input text, if the task uses one.
        score: The model's confidence. Each subclass defines its meaning.
        cut_to: If `text` was too long, the truncated text that the model read.
        id: The ID of the manifest's row, if it has one.
        right: The right image of a pair.
    """

    # The subclass's attribute that `to_dict` reports as the prediction.
    _output: ClassVar[str] = 'score'

    image: ImageInput = field(repr=False, compare=False)
    text: str | None
    score: float
    cut_to: str | None = None
    id: Any = None
    right: ImageInput | None = field(default=None, repr=False, compare=False)

    def _get_image_names(self) -> dict[str, str]:
        if self.right is None:
            return {'image': get_image_name(self.image)}
        return {'left': get_image_name(self.image), 'right': get_image_name(self.right)}

    def _get_outputs(self) -> dict[str, Any]:
        return {self._output: getattr(self, self._output), 'score': self.score}

    @property
    def summary(self) -> str:
        """The prediction, as a short line of text."""
        return f'score {self.score:.3f}'

    def to_dict(self) -> dict[str, Any]:
        """Return the inputs, the prediction and the score, as `--json` prints them."""
        inputs = dict(id=self.id, **self._get_image_names(), text=self.text, cut_to=self.cut_to)
        return {k: value for k, value in inputs.items() if value is not None} | self._get_outputs()

    def __str__(self) -> str:
        text = [repr(self.text)] if self.text else []
        return '  '.join([*self._get_image_names().values(), *text, self.summary])

    def panels(self) -> list[Panel]:
        """Return the titled pictures that `draw` shows for a single image."""
        return [Panel(_read_for_display(self.image), self.summary)]

    def draw(self) -> Image.Image:
        """Draw the image, or both of a pair, with the text and the prediction."""
        title = self.cut_to or self.text or ''
        if self.right is None:
            return render_sheet([self.panels()], title)
        left, right = _read_for_display(self.image), _read_for_display(self.right)
        panels = [Panel(left, 'left'), Panel(right, 'right')]
        return render_sheet([panels], f'{title}\n{self.summary}')


@dataclass(frozen=True, kw_only=True)
class Prediction(Result):
    """The result of a task that has no result class of its own.

    Attributes:
        outputs: The dict that the task's `spec.outputs` function returned. If the dict has no
            'score' key, the result's `score` is NaN.
    """

    outputs: dict[str, Any]

    def _get_outputs(self) -> dict[str, Any]:
        return self.outputs

    @property
    def summary(self) -> str:
        """Each output's name and value."""
        return '  '.join(
            f'{name} {value:.3f}' if isinstance(value, float) else f'{name} {value}'
            for name, value in self.outputs.items()
        )


@dataclass(frozen=True, kw_only=True)
class Grounding(Result):
    """The location of a phrase in an image.

    `score` is the highest cosine similarity in `affinity`, from -1 to 1. `box`, `score` and `mask`
    describe the single best box. `boxes`, `scores` and `masks` describe the objects that score at
    least the threshold. `to_dict` includes `found`, `boxes` and `scores` only if there is a
    threshold.

    Attributes:
        box: The single best box, even if the object is absent. It is (x1, y1, x2, y2) in the pixels
            of the image after EXIF rotation. If there are several objects, it may cover them all.
        affinity: The cosine similarity between the phrase and each patch, `(rows, columns)`.
        recipe: An object that computes `mask` on demand, so that results for many images take
            little memory.
        boxes: The box of every object that was found, best first. The list may be empty.
        scores: The score of each object, from 0 to 1. It is the height of the object's peak in the
            probability map, `sigmoid(2 * gain * affinity)`.
        min_score: The threshold that selected `boxes`. If it is None, `boxes` is `[box]`.
        gain: The factor to apply to `affinity` before you pass it to `decode_instances`.
        notice: A warning that is issued when you access `found`. It is set only if the model was
            never trained on phrases that match no object.
    """

    box: Box
    affinity: np.ndarray = field(repr=False, compare=False)
    recipe: LazyMask = field(repr=False, compare=False)
    boxes: list[Box] = field(default_factory=list, hash=False)
    scores: list[float] = field(default_factory=list, compare=False)
    min_score: float | None = field(default=None, repr=False)
    gain: float = field(default=1.0, repr=False, compare=False)
    notice: AbsenceNotice | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.min_score is None and not self.boxes:
            probability = ACTIVATIONS['sigmoid'](torch.tensor(self.gain * self.score))
            object.__setattr__(self, 'boxes', [self.box])
            object.__setattr__(self, 'scores', [float(probability)])

    def _get_outputs(self) -> dict[str, Any]:
        outputs = {'box': list(self.box), 'score': self.score}
        if self.min_score is None:
            return outputs
        boxes = [list(box) for box in self.boxes]
        return outputs | {'found': bool(boxes), 'boxes': boxes, 'scores': list(self.scores)}

    @property
    def found(self) -> bool:
        """Whether there is any box in `boxes`."""
        if self.notice:
            self.notice.warn()
        return bool(self.boxes)

    @property
    def mask(self) -> np.ndarray:
        """The boolean mask for `box`. It has the same `(height, width)` as the image."""
        return self.recipe.mask()[0].numpy()

    @property
    def encoded_mask(self) -> dict:
        """`mask` in COCO's run-length encoding."""
        return encode_mask(self.mask)

    @property
    def masks(self) -> np.ndarray:
        """A boolean mask for each of `boxes`, as `(len(boxes), height, width)`."""
        return decode_masks_within(self, max(self.recipe.size))

    @property
    def summary(self) -> str:
        """The rounded boxes with their scores, or 'not found'."""
        if self.min_score is None:
            return f'box {_format_box(self.box)}  {super().summary}'
        pairs = zip(self.boxes, self.scores, strict=True)
        objects = [f'box {_format_box(box)}  score {score:.3f}' for box, score in pairs]
        return ';  '.join(objects) or 'not found'

    def panels(self) -> list[Panel]:
        """Return the image with its boxes and masks, and the heat map of `affinity`."""
        picture = _read_for_display(self.image)
        height, width = self.recipe.size
        mask = np.logical_or.reduce(decode_masks_within(self, max(picture.shape)))
        boxes, scores, title, limits = [self.box], list[float](), self.summary, None
        if self.min_score is not None:  # Fixed limits make an empty map look empty.
            boxes, scores, limits = self.boxes, self.scores, COSINE_RANGE
            title = f'{len(boxes)} found' if boxes else 'not found'
        fractions = np.reshape(boxes, (-1, 4)) / [width, height, width, height]
        outlined = Panel(draw_boxes(picture, fractions, mask, scores=scores), title)
        return [outlined, make_heat_map_panel(picture, self.affinity, limits=limits)]


def decode_masks_within(result: Grounding, max_side: int) -> np.ndarray:
    """Decode a result's `masks`. To save memory, they may shrink to a longer side of `max_side`."""
    height, width = result.recipe.size
    scale = min(1, max_side / max(height, width))
    rows, columns = (max(1, round(scale * side)) for side in (height, width))
    if result.min_score is None:
        return result.recipe.resize(rows, columns).mask().numpy()
    if not result.boxes:
        return np.zeros((0, rows, columns), bool)
    boxes = torch.tensor(result.boxes) * torch.tensor([columns / width, rows / height] * 2)
    affinity = result.gain * torch.tensor(result.affinity)
    return decode_instance_masks(affinity, boxes, (rows, columns)).numpy()


@dataclass(frozen=True, kw_only=True)
class Answer(Result):
    """The answer to a question.

    For a VQA model, `score` is the model's estimate of the answer's VQA accuracy, from 0 to 1. For
    a generated answer, `score` is the probability of that answer.

    Attributes:
        answer: The predicted answer.
    """

    _output = 'answer'
    answer: str

    @property
    def summary(self) -> str:
        """The answer and the score."""
        return f'{self.answer}  {super().summary}'


@dataclass(frozen=True, kw_only=True)
class Caption(Result):
    """A generated `caption`. `score` is the probability of the caption."""

    _output = 'caption'
    caption: str

    @property
    def summary(self) -> str:
        """The caption."""
        return self.caption


@dataclass(frozen=True, kw_only=True)
class NLVRResult(Result):
    """The decision whether a sentence is true of a pair of images.

    `answer` is True or False. `score` is the probability that the sentence is true.
    """

    _output = 'answer'
    answer: bool

    @property
    def summary(self) -> str:
        """The answer, as 'true' or 'false', and the score."""
        return f'{str(self.answer).lower()}  {super().summary}'


@dataclass(frozen=True, kw_only=True)
class Match(Result):
    """An image that a search found. `score` is the image-text matching logit, and higher is better.

    Attributes:
        rank: The image's position in the results, starting from 1.
    """

    _output = 'rank'
    rank: int

    def __str__(self) -> str:
        return f'{self.rank:>3}  {self.score:8.3f}  {get_image_name(self.image)}'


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
    """Draw the first 50 images of a search in a grid, each with its rank, name and score."""
    panels = []
    for match in matches[:_MAX_DRAWN_MATCHES]:
        title = f'{match.rank}. {os.path.basename(get_image_name(match.image))}\n{match.summary}'
        panels.append(Panel(_read_for_display(match.image), title))
    return render_sheet(split_into_rows(panels, 5), matches[0].text or '')
