"""Prepare the cards of the report's gallery, each of which shows one wrong prediction."""

import base64
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlc_mm.datasets.images import read_photo
from vlc_mm.errors import InputError, UnreadableImageError
from vlc_mm.evaluation.saved_run import SavedRun
from vlc_mm.evaluation.verdicts import Verdict
from vlc_mm.visualization.overlays import COSINE_RANGE, draw_heat_map

_LONGER_SIDE = 400
_DRAFT_SIDE = 2 * _LONGER_SIDE  # A large JPEG is decoded at a reduced size of at least this.
_SEPARATOR = re.compile(r'[\\/]+')  # The test may have run on Windows.


def _load_image(path: str, root: Path | None, height: int, width: int) -> Image.Image:
    """Load the longest tail of `path` that exists under `root`, or else `path` itself.

    Raises:
        InputError: If the image is missing, unreadable, or not the one that was tested.
    """
    if root is not None:
        parts = _SEPARATOR.split(path)
        candidates = (os.path.join(root, *parts[start:]) for start in range(len(parts)))
        path = next(filter(os.path.isfile, candidates), path)
    if not os.path.isfile(path):
        raise InputError(f'{path} does not exist' + (f', nor is it under {root}.' if root else '.'))
    try:
        pixels, (actual_height, actual_width) = read_photo(path, (height, width), None, _DRAFT_SIDE)
    except UnreadableImageError as error:
        raise InputError(f'{path} {error.reason}.') from error
    # The boxes fit a scaled copy, but not a crop or another image.
    if abs(actual_width * height / (actual_height * width) - 1) > 0.02:
        actual = f'{actual_width} x {actual_height}'
        raise InputError(f'{path} is {actual}, but was tested at {width} x {height}.')
    return Image.fromarray(pixels[..., ::-1])


def _draw_saved_affinity(
    affinity: Any, image: np.ndarray | None, size: tuple, limits: tuple[float, float] | None
) -> np.ndarray | None:
    """Draw a saved map over the thumbnail, or alone. Return None unless it is a finite 2D array."""
    try:
        values = np.array(affinity, dtype=np.float32)
    except (TypeError, ValueError, OverflowError):
        return None
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        return None
    if image is None:
        return draw_heat_map(np.zeros((size[1], size[0], 3), np.uint8), values, 1, limits)
    return draw_heat_map(image, values, 0.75, limits)


def _to_data_uri(image: np.ndarray | None) -> str | None:
    if image is None:
        return None
    Image.fromarray(image).save(buffer := io.BytesIO(), 'JPEG', quality=82)
    return f'data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}'


def _scale_to_xywh(box: np.ndarray, scale: float) -> list[float]:
    corners = box.reshape(2, 2) * scale
    return np.concatenate([corners.min(axis=0), np.ptp(corners, axis=0)]).round(1).tolist()


class Card:
    """What the template shows of one wrong prediction.

    Attributes:
        row: The record's index in the file of predictions.
        text: The expression.
        split: The name of its split, or ''.
        file_name: The image's name, without its folder.
        summary: A few words on what is wrong.
        size: The width and height of the thumbnails.
        gt_boxes: The true boxes, as x, y, width and height in the thumbnails' pixels.
        pred_boxes: The predicted boxes, likewise.
        image: The image's thumbnail as a data URI, or None if it cannot be shown.
        heat_map: The heat map's thumbnail as a data URI, or None if no valid map was saved.
        problem: A sentence on why the image cannot be shown, if it cannot.
    """

    def __init__(self, run: SavedRun, row: int, verdict: Verdict, image_root: Path | None) -> None:
        """Make the card of one prediction. An image that cannot be shown is noted on the card.

        Args:
            run: The predictions.
            row: The index of the prediction to show.
            verdict: What is wrong with it.
            image_root: The folder that the images have moved to since the test, if they have.
        """
        path, (height, width) = run.image_paths[row], run.image_sizes[row].tolist()
        self.row = row
        self.text = run.texts[row]
        self.split = run.splits[row]
        self.file_name = _SEPARATOR.split(path)[-1]
        self.summary = verdict.summary

        scale = _LONGER_SIDE / max(height, width)
        self.size = (max(round(width * scale), 1), max(round(height * scale), 1))
        self.gt_boxes = [_scale_to_xywh(box, scale) for box in verdict.gt_boxes]
        self.pred_boxes = [_scale_to_xywh(box, scale) for box in verdict.pred_boxes]

        thumbnail = self.problem = None
        try:
            thumbnail = np.array(_load_image(path, image_root, height, width).resize(self.size))
        except InputError as error:
            self.problem = str(error)
        self.image = _to_data_uri(thumbnail)
        limits = None if self.pred_boxes else COSINE_RANGE
        heat_map = _draw_saved_affinity(run.affinities[row], thumbnail, self.size, limits)
        self.heat_map = _to_data_uri(heat_map)
