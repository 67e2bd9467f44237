"""A checkpoint's model, together with the transforms that resized its test images."""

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
from mmengine.dataset import Compose
from mmengine.logging import MMLogger
from mmpretrain.registry import MODELS, TRANSFORMS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.checkpoints import Checkpoint, build_model, load_checkpoint
from vlc_mm.engine.gpu_checks import require_allotted_gpus
from vlc_mm.errors import InputError
from vlc_mm.inference.objects import AbsenceNotice
from vlc_mm.inference.precision import autocast_to, set_precision
from vlc_mm.inference.queries import PreprocessedQuery, get_image_name
from vlc_mm.models import ImageTokens, TaskSpec
from vlc_mm.models.backbones.staged import StagedBackbone
from vlc_mm.training.configs import parse_image_size, set_transform_size

# These only move pixels, so they are safe to build from a checkpoint of unknown origin.
_RESIZE_TRANSFORMS = (
    *('StretchImage', 'ResizeToPatches', 'Resize'),
    *('ResizeEdge', 'QuickResizeEdge', 'CenterCrop'),
)
_RESNET_IMAGE_SIZE = 224
# Completes the sentence "These weights cannot ...".
_PURPOSES = {
    'ground': 'ground a phrase',
    'ask': 'answer a question',
    'caption': 'write a caption',
    'compare': 'compare two images',
    'search': 'search by text',
    'predict': 'predict',
    'export': 'be exported to ONNX',
}


@dataclass(frozen=True)
class InferenceModel:
    """A model that is ready to predict.

    Attributes:
        checkpoint: Where its weights come from.
        model: The module, in eval mode and on its device.
        transforms: The configs of the transforms that resize an image for it.
        precision: One of `precision.PRECISIONS`.
    """

    checkpoint: Checkpoint
    model: Any
    transforms: list[dict]
    precision: str = 'float32'

    @property
    def source(self) -> str:
        """The checkpoint's path or name, for messages."""
        return self.checkpoint.source

    @property
    def spec(self) -> TaskSpec:
        """The task's declaration. A model without one is an image classifier of MMPretrain's."""
        return getattr(self.model, 'spec', TaskSpec(needs_text=False))

    @property
    def device(self) -> torch.device:
        """The model's device."""
        return torch.device(self.model.data_preprocessor.device)

    @cached_property
    def absence_notice(self) -> AbsenceNotice | None:
        """The warning for a grounding model that never trained on absent objects, or None."""
        return None if getattr(self.model, 'knows_absence', True) else AbsenceNotice(self.source)

    @cached_property
    def _pipeline(self) -> Compose:
        # JSON has turned each size into a list, and MMCV wants a tuple.
        configs = [
            {key: tuple(value) if isinstance(value, list) else value for key, value in t.items()}
            for t in self.transforms
        ]
        try:
            return Compose([TRANSFORMS.build(config) for config in configs])
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f'The test pipeline of {self.source} cannot be built ({error}). Upgrade vlc_mm.'
            ) from error

    def resize(self, bgr: np.ndarray) -> Tensor:
        """Resize a uint8 BGR image `(H, W, 3)` to the `(3, h, w)` that the preprocessor takes."""
        pixels = self._pipeline({'img': bgr, 'img_shape': bgr.shape[:2]})['img']
        return torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1)))

    @cached_property
    def fixed_size(self) -> tuple[int, ...] | None:
        """The (height, width) that `resize` gives every image, or None if it varies."""
        images = (np.zeros((*sides, 3), np.uint8) for sides in ((300, 600), (600, 300)))
        sizes = {tuple(self.resize(image).shape[1:]) for image in images}
        for size in sizes:
            self.model.backbone.grid_of(size)  # Raises unless it divides into patches.
        return sizes.pop() if len(sizes) == 1 else None

    def autocast(self) -> AbstractContextManager:
        """Return the context in which the model runs at its precision."""
        return autocast_to(self.precision, self.device)

    def collate(self, batch: Sequence[PreprocessedQuery], wants_instances: bool = False) -> dict:
        """Pack a batch as the model's `test_step` and its data preprocessor take it.

        `wants_instances` asks a grounding model for all its boxes, even if it has no threshold.
        """
        text_field = getattr(self.model, 'text_field', 'text')
        samples = []
        for item in batch:
            metainfo = dict(sample_idx=item.index, ori_shape=item.original_size, defers_mask=True)
            metainfo['img_path'] = get_image_name(item.query.images[0])
            metainfo['wants_instances'] = wants_instances
            samples.append(DataSample(metainfo=metainfo, **{text_field: item.query.text}))
        # A task on pairs takes a list of the left images and a list of the right ones.
        sides = [list(side) for side in zip(*(item.pixels for item in batch), strict=True)]
        return {'inputs': sides if len(sides) > 1 else sides[0], 'data_samples': samples}

    def run_image_stem(self, batch: Sequence[PreprocessedQuery]) -> ImageTokens:
        """Normalize and pad a batch's images, and run a `VLCTask`'s image stem on them."""
        inputs = self.model.data_preprocessor(self.collate(batch), False)
        patch_mask = self.model.patch_mask(inputs['images'], inputs['data_samples'])
        return self.model.run_image_stem(inputs['images'], patch_mask=patch_mask)

    def without_crop(self) -> 'InferenceModel':
        """Return a copy that stretches images instead of cropping them, so a map covers all."""
        crops = [t['crop_size'] for t in self.transforms if t['type'] == 'CenterCrop']
        if not crops:
            return self
        size = parse_image_size(crops[-1])[::-1]
        return replace(self, transforms=[dict(type='StretchImage', size=size)])

    def to_precision(self, precision: str) -> 'InferenceModel':
        """Convert the model's weights in place, and return a copy that runs at `precision`."""
        set_precision(self.model, precision, self.device)
        return replace(self, precision=precision)

    def require(self, command: str) -> None:
        """Raise `InputError` unless the model can serve the subcommand `command`."""
        can_predict = hasattr(self.model, 'predict')
        commands = ['predict', self.spec.command] if can_predict else []
        if command not in commands and not (command == 'export' and self.spec.onnx_task):
            hint = f'; this one serves `{self.spec.command}`' if can_predict else ''
            raise InputError(
                f'{self.source} holds {self.checkpoint.kind} weights, which cannot '
                f'{_PURPOSES[command]}. Give a checkpoint that was trained for that{hint}.'
            )
        if hasattr(self.model, 'require_can_predict'):
            self.model.require_can_predict()

    def require_finite(self, outputs: Tensor) -> None:
        """Raise `InputError` if any of the model's `outputs` is NaN or infinite."""
        if not torch.isfinite(outputs).all():
            raise InputError(f'{self.source} predicts NaN. Check that its training converged.')


def _default_transform(model: Any) -> dict:
    encoder = next((part for part in model.modules() if isinstance(part, StagedBackbone)), None)
    if encoder is None:
        return dict(type='StretchImage', size=_RESNET_IMAGE_SIZE)
    size = [side * encoder.patch_size for side in encoder.grid]
    if encoder.takes_padding:
        return dict(type='ResizeToPatches', short_side=min(size), patch_size=encoder.patch_size)
    return dict(type='StretchImage', size=size)


def _test_transforms(checkpoint: Checkpoint, model: Any, image_size: Any) -> list[dict]:
    stored = checkpoint.metadata.get('steps') or []
    if skipped := [t['type'] for t in stored if t['type'] not in _RESIZE_TRANSFORMS]:
        warnings.warn(
            f'The test pipeline of {checkpoint.source} has {", ".join(skipped)}, which is left '
            'out here. To apply it, use tools/test.py with the config.',
            stacklevel=1,
        )
    transforms = [dict(t) for t in stored if t['type'] in _RESIZE_TRANSFORMS]
    if not transforms:
        transforms = [_default_transform(model)]
        # A captioner's ResNet takes any size, so its weights do not show the right one.
        if image_size is None and 'words' in checkpoint.metadata:
            warnings.warn(
                f'{checkpoint.source} does not state its image size. If that was not '
                f'{transforms[0].get("size")}, give image_size.',
                stacklevel=1,
            )
    if image_size is not None:
        set_transform_size(transforms, image_size)
    return transforms


def _select_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        require_allotted_gpus()
    try:
        device = torch.device(name or ('cuda' if torch.cuda.is_available() else 'cpu'))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise InputError(f'The device {name} cannot be used ({reason}). Try cpu.') from error
    return device


@contextmanager
def _log_warnings_only() -> Iterator[None]:
    """Hide the report of loaded tensors. It matters in training; here a missing one is an error."""
    logger = MMLogger.get_current_instance()
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def load_inference_model(
    source: str | PathLike,
    device: str | torch.device | None = None,
    image_size: int | Sequence[int] | None = None,
    with_mim_head: bool = False,
    **options: Any,
) -> InferenceModel:
    """Load a checkpoint as the model that its task names for inference.

    Args:
        source: As for `load_checkpoint`.
        device: Default: a GPU if there is one.
        image_size: A side or (height, width), in place of the size that it was tested at.
        with_mim_head: Build the pretraining model instead, if there is an MIM decoder.
        **options: Arguments of the model, as for `build_model`.
    """
    device = _select_device(device)
    checkpoint = load_checkpoint(source)
    task_class = MODELS.module_dict.get(checkpoint.metadata.get('task'))
    task = None
    if with_mim_head and checkpoint.has('mim_head.'):
        task = 'VLCPretraining' if checkpoint.vision_only else None
    elif hasattr(task_class, 'inference_task'):
        task = task_class.inference_task(checkpoint)
    with _log_warnings_only():
        model = build_model(checkpoint, task, options, strict=task is None)
    transforms = _test_transforms(checkpoint, model, image_size)
    # Without its weights, which would keep the whole file mapped in memory.
    checkpoint = replace(checkpoint, state_dict={}, raw_state_dict={})
    return InferenceModel(checkpoint, model.to(device), transforms)
