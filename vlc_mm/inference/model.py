"""A checkpoint's model, with the steps by which its test pipeline sized images."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.logging import MMLogger
from mmpretrain.registry import TRANSFORMS
from torch import Tensor

from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.checkpoints.build import build_loaded, stored_config
from vlc_mm.checkpoints.checkpoint import Checkpoint, contents_of
from vlc_mm.errors import InputError
from vlc_mm.inference.precision import computing_in, set_precision
from vlc_mm.models.backbones.staged import StagedBackbone
from vlc_mm.training.configs import resize_steps, sides_of

# A checkpoint's word is enough to build these, which only move pixels.
_SIZING_STEPS = (
    'StretchImage',
    'ResizeToPatches',
    'Resize',
    'ResizeEdge',
    'QuickResizeEdge',
    'CenterCrop',
)
_CAPTIONER_SIDE = 224
_COMMANDS = {
    'VLCGrounding': 'ground',
    'VLCVQA': 'ask',
    'VLCAnswerGeneration': 'ask',
    'VLCNLVR': 'compare',
    'VLCPretraining': 'search',
    'VLCMatching': 'search',
    'VLCRetrieval': 'search',
    'SelfRetrievalCaptioner': 'caption',
}


@dataclass(frozen=True)
class InferenceModel:
    """`kind` names the checkpoint's weights in messages. `steps` are configs of transforms."""

    source: str
    kind: str
    model: Any
    steps: list[dict]
    reads_text: bool
    precision: str = 'float32'

    @cached_property
    def _pipeline(self) -> Compose:
        # A stored size is a list, and MMCV wants a tuple.
        steps = [
            {k: tuple(v) if isinstance(v, list) else v for k, v in s.items()} for s in self.steps
        ]
        try:
            return Compose([*map(TRANSFORMS.build, steps)])
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f'The test pipeline of {self.source} cannot be built ({error}). Upgrade vlc_mm.'
            ) from error

    def sized(self, bgr: np.ndarray) -> Tensor:
        """`(3, H, W)` bytes in BGR order, for the model's data preprocessor."""
        pixels = self._pipeline({'img': bgr, 'img_shape': bgr.shape[:2]})['img']
        return torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1)))

    @cached_property
    def fixed_size(self) -> tuple[int, ...] | None:
        """The (height, width) that the steps give every photo, or None if that varies."""
        photos = (np.zeros((*sides, 3), np.uint8) for sides in ((300, 600), (600, 300)))
        sizes = {tuple(self.sized(photo).shape[1:]) for photo in photos}
        for size in sizes:
            self.model.backbone.grid_of(size)
        return sizes.pop() if len(sizes) == 1 else None

    def computing(self) -> AbstractContextManager:
        return computing_in(self.precision, torch.device(self.model.data_preprocessor.device))

    def uncropped(self) -> 'InferenceModel':
        """With steps that keep the whole image, so that a map spans it."""
        crops = [step['crop_size'] for step in self.steps if step['type'] == 'CenterCrop']
        if not crops:
            return self
        return replace(self, steps=[dict(type='StretchImage', size=sides_of(crops[-1])[::-1])])

    def in_precision(self, precision: str) -> 'InferenceModel':
        """It changes the model."""
        set_precision(self.model, precision, torch.device(self.model.data_preprocessor.device))
        return replace(self, precision=precision)

    def require(self, wanted: type | tuple[type, ...], purpose: str) -> None:
        if isinstance(self.model, wanted):
            return
        other = _COMMANDS.get(self.kind.rpartition(' ')[2])
        raise InputError(
            f'{self.source} holds {self.kind} weights, which cannot {purpose}. Give a checkpoint '
            'that was trained for that' + (f'; this one serves `{other}`.' if other else '.')
        )


def _usual_steps(model: Any) -> list[dict]:
    encoder = next((part for part in model.modules() if isinstance(part, StagedBackbone)), None)
    if encoder is None:
        return [dict(type='StretchImage', size=_CAPTIONER_SIDE)]
    size = [side * encoder.patch_size for side in encoder.grid]
    if encoder.takes_padding:
        return [dict(type='ResizeToPatches', short_side=min(size), patch_size=encoder.patch_size)]
    return [dict(type='StretchImage', size=size)]


def _steps(contents: Checkpoint, model: Any, image_size: Any) -> list[dict]:
    stated = contents.fields.get('steps') or []
    if others := [step['type'] for step in stated if step['type'] not in _SIZING_STEPS]:
        warnings.warn(
            f'The test pipeline of {contents.source} has {", ".join(others)}, which is left out '
            'here. To apply it, use tools/test.py with the config.',
            stacklevel=1,
        )
    steps = [dict(step) for step in stated if step['type'] in _SIZING_STEPS]
    if not steps and image_size is None and 'words' in contents.fields:
        warnings.warn(
            f'{contents.source} does not state its image size. If that was not '
            f'{_usual_steps(model)[0].get("size")}, give image_size.',
            stacklevel=1,
        )
    steps = steps or _usual_steps(model)
    if image_size is not None:
        resize_steps(steps, image_size)
    return steps


def _device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ('cuda' if torch.cuda.is_available() else 'cpu'))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise InputError(f'The device {name} cannot be used ({reason}). Try cpu.') from error
    return device


@contextmanager
def _without_notes() -> Iterator[None]:
    """Which tensors were loaded matters to training. Here a missing one is an error."""
    logger = MMLogger.get_current_instance()

    def serious(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logger.addFilter(serious)
    try:
        yield
    finally:
        logger.removeFilter(serious)


def load(
    source: str | PathLike,
    device: str | torch.device | None = None,
    image_size: int | Sequence[int] | None = None,
    reconstructing: bool = False,
    **options: Any,
) -> InferenceModel:
    """The checkpoint's own task; for pretraining, its matching head or its bare encoder.

    With `reconstructing`, it is the pretraining model wherever there is an MIM decoder.
    """
    place = _device(device)
    checkpoint = read_checkpoint(str(source), lazily=True)
    contents, task = contents_of(checkpoint), None
    if reconstructing and contents.holds('mim_head.'):
        task = 'VLCPretraining' if contents.vision_only else None
    elif contents.fields.get('task') == 'VLCPretraining':
        task = 'VLCMatching' if contents.holds('itm_head.') else 'VLCTask'
    config = Config(stored_config(checkpoint, contents, task))
    try:
        config.merge_from_dict(options)
    except (TypeError, KeyError) as error:
        raise InputError(f'The options do not fit {source}: {error}') from error
    with _without_notes():
        model = build_loaded(config.to_dict(), checkpoint, str(source), whole=task is None)
    steps = _steps(contents, model, image_size)
    return InferenceModel(
        str(source), contents.kind, model.to(place), steps, not contents.vision_only
    )
