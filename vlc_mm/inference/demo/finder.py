"""Read an uploaded photo and run the model on it, for both the page and the HTTP API."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from PIL import Image

from vlc_mm.datasets.images import read_photo
from vlc_mm.errors import InputError, UnreadableImageError
from vlc_mm.inference.batching import InferenceBatcher
from vlc_mm.inference.model import InferenceModel
from vlc_mm.inference.objects import BoxFilter
from vlc_mm.inference.predictor import run_queries
from vlc_mm.inference.queries import Query
from vlc_mm.inference.results import Grounding

MAX_PHRASES = 8
PREVIEW_SIDE = 1024


def shorten(text: str, limit: int = 60) -> str:
    """Cut a user's text to at most `limit` characters, for a label or a message."""
    return text if len(text) <= limit else f'{text[: limit - 1].rstrip()}…'


def split_phrases(text: str) -> list[str]:
    """Return the distinct phrases in a text, which semicolons or line breaks separate."""
    phrases = (phrase.strip() for phrase in re.split('[;\r\n]', text))
    return list(dict.fromkeys(filter(None, phrases)))


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that, after the block, contains the warnings meant for the user."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always', UserWarning)
        yield messages
    messages += dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning)


@contextmanager
def explain_unreadable(path: str) -> Iterator[None]:
    """Replace a decoding error with one sentence that does not contain the server's path."""
    name = shorten(os.path.basename(path))
    if not os.path.isfile(path):
        raise InputError(f'{name} has expired on the server, so add it again.')
    try:
        yield
    except UnreadableImageError as error:
        reason = error.reason
        if reason.startswith('cannot be decoded'):
            reason = 'is damaged or is not an image, so try a JPEG, PNG or HEIC photo'
        raise InputError(f'{name} {reason}.') from error


@dataclass(frozen=True)
class Upload:
    """A photo that could be decoded.

    Attributes:
        path: Its file in Gradio's cache.
        size: Its (height, width) when upright.
        preview: An RGB copy whose longer side is `PREVIEW_SIDE`.
    """

    path: str
    size: tuple[int, int]
    preview: Image.Image

    @classmethod
    def read(cls, path: str) -> 'Upload':
        """Decode a file at a reduced size, or raise an `InputError` that says what is wrong."""
        with explain_unreadable(path):
            pixels, (height, width) = read_photo(path, min_side=PREVIEW_SIDE)
        scale = PREVIEW_SIDE / max(height, width)
        size = max(1, round(scale * width)), max(1, round(scale * height))
        return cls(path, (height, width), Image.fromarray(pixels[..., ::-1]).resize(size))

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return os.path.basename(self.path)


@dataclass(frozen=True)
class Findings:
    """The model's candidates for some phrases in a photo, before any threshold is applied.

    Attributes:
        photo: The photo.
        candidates: A result for each phrase, with every object, however low its score.
        warnings: Messages about the phrases, such as words that the model does not know.
    """

    photo: Upload
    candidates: list[Grounding]
    warnings: list[str]

    def select(self, min_score: float | None) -> list[Grounding]:
        """Keep each phrase's objects that score at least `min_score`, or with None its best box."""
        results = []
        for result in self.candidates:
            count = 0 if min_score is None else sum(score >= min_score for score in result.scores)
            boxes, scores = result.boxes[:count], result.scores[:count]
            results.append(replace(result, boxes=boxes, scores=scores, min_score=min_score))
        return results

    def to_dict(self, min_score: float | None) -> dict[str, Any]:
        """Return what `/find` returns and the page saves as JSON."""
        height, width = self.photo.size
        results = [
            dict(text=r.text, found=bool(r.boxes), boxes=[*map(list, r.boxes)], scores=r.scores)
            for r in self.select(min_score)
        ]
        photo = dict(image=self.photo.name, width=width, height=height)
        return dict(**photo, min_score=min_score, results=results, warnings=self.warnings)


class Finder:
    """Runs a grounding model on one photo at a time. It is not thread-safe.

    Attributes:
        batcher: The model's data loader.
        tokenizer: The model's tokenizer.
        min_score: The model's threshold, or None if it always returns one box.
        knows_absence: Whether training had phrases that match nothing.
        has_useful_scores: False for SigLIP before fine-tuning, whose scores are all close to 0.5.
    """

    def __init__(self, inference_model: InferenceModel) -> None:
        self.batcher = InferenceBatcher(inference_model)
        self.tokenizer = inference_model.model.tokenizer
        self.min_score: float | None = getattr(inference_model.model, 'min_score', None)
        self.knows_absence = inference_model.absence_notice is None
        self.has_useful_scores = getattr(inference_model.model.backbone, 'fusion', True) is not None

    def find(self, photo: Upload, phrases: Sequence[str]) -> Findings:
        """Find the candidates for each phrase.

        Raises:
            InputError: If there are no phrases or too many, or the photo's file has expired.
        """
        if not phrases:
            raise InputError('Type a phrase that says what to find.')
        if len(phrases) > MAX_PHRASES:
            raise InputError(f'There are {len(phrases)} phrases. Give at most {MAX_PHRASES}.')
        queries = [Query((photo.path,), phrase) for phrase in phrases]
        with collect_warnings() as messages, explain_unreadable(photo.path):
            pairs = run_queries(self.batcher, 'ground', queries, BoxFilter(min_score=0))
            candidates = [cast(Grounding, result) for _, result in pairs]
        return Findings(photo, candidates, [m.replace(photo.path, photo.name) for m in messages])
