"""The pictures and figures of one error."""

import base64
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image

from vlc_mm.datasets.images import read_bgr
from vlc_mm.errors import UnreadableImageError
from vlc_mm.evaluation.saved_run import SavedRun

_LONGER_SIDE = 400
_HEAT_OPACITY = 0.75


@dataclass(frozen=True)
class Card:
    """Boxes are x, y, width and height in the pictures, which are data URIs of `size`."""

    row: int
    text: str
    split: str
    file_name: str
    iou: float
    confidence: float | None
    size: tuple[int, int]
    true_box: list[float]
    box: list[float]
    photo: str | None
    heat: str | None
    problem: str | None


def _parts(path: str) -> list[str]:
    return re.split(r'[\\/]+', path)


def _located(path: str, root: Path | None) -> str:
    """The longest end of `path` that exists under `root`, or else `path` itself."""
    if root is None:
        return path
    parts = _parts(path)
    ends = (os.path.join(root, *parts[start:]) for start in range(len(parts)))
    return next(filter(os.path.isfile, ends), path)


def _photo(path: str, root: Path | None, height: int, width: int) -> Image.Image | str:
    """The photo, or a sentence on why it cannot be shown."""
    if not os.path.isfile(path := _located(path, root)):
        return f'{path} does not exist' + (f', nor is it under {root}.' if root else '.')
    try:
        photo = Image.fromarray(read_bgr(path, (height, width))[..., ::-1])
    except UnreadableImageError as error:
        return f'{path} {error.reason}.'
    # The boxes suit a scaled copy, but not a crop or another photo.
    if abs(photo.width * height / (photo.height * width) - 1) > 0.02:
        return f'{path} is {photo.width} x {photo.height}, but was tested at {width} x {height}.'
    return photo


def _heat(affinity: Any, photo: Image.Image | None, size: tuple[int, int]) -> Image.Image | None:
    try:
        cosines = np.array(affinity, dtype=np.float32)
    except (TypeError, ValueError, OverflowError):
        return None
    if cosines.ndim != 2 or not cosines.size or not np.isfinite(cosines).all():
        return None
    stretched = (cosines - cosines.min()) / max(float(np.ptp(cosines)), 1e-6)
    values = Image.fromarray(stretched.astype(np.float32)).resize(size, Image.Resampling.BILINEAR)
    heat = Image.fromarray(colormaps['inferno'](np.asarray(values), bytes=True)[..., :3])
    return Image.blend(photo.convert('L').convert('RGB'), heat, _HEAT_OPACITY) if photo else heat


def _data_uri(picture: Image.Image | None) -> str | None:
    if picture is None:
        return None
    picture.save(buffer := io.BytesIO(), 'JPEG', quality=82)
    return f'data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}'


def make_card(run: SavedRun, row: int, image_root: Path | None) -> Card:
    height, width = run.sizes[row].tolist()
    scale = _LONGER_SIDE / max(height, width)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    found = _photo(run.photos[row], image_root, height, width)
    photo = None if isinstance(found, str) else found.resize(size, Image.Resampling.BICUBIC)

    def placed(box: np.ndarray) -> list[float]:
        corners = box.reshape(2, 2) * scale
        return np.concatenate([corners.min(axis=0), np.ptp(corners, axis=0)]).round(1).tolist()

    return Card(
        row=row,
        text=run.texts[row],
        split=run.splits[row],
        file_name=_parts(run.photos[row])[-1],
        iou=float(run.box_iou[row]),
        confidence=None if np.isnan(run.confidence[row]) else float(run.confidence[row]),
        size=size,
        true_box=placed(run.true_boxes[row]),
        box=placed(run.boxes[row]),
        photo=_data_uri(photo),
        heat=_data_uri(_heat(run.affinities[row], photo, size)),
        problem=found if isinstance(found, str) else None,
    )
