"""Loads a checkpoint of any layout into a model, and accounts for every tensor."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.logging import MMLogger, print_log
from torch import Tensor

from vlc_mm.checkpoints import adapters, metadata, mismatches
from vlc_mm.checkpoints.checkpoint import LATE_FUSION, Checkpoint, interpret
from vlc_mm.checkpoints.converters import StateDict
from vlc_mm.checkpoints.mismatches import POOLERS, VQA_OUTPUT_LAYER
from vlc_mm.errors import InputError
from vlc_mm.ops.patches import resize_positions, stretch_positions


def summarise_keys(keys: list[str]) -> str:
    """List parameter names in one line, grouped by their first two components."""
    modules = defaultdict(list)
    for key in keys:
        modules['.'.join(key.split('.')[:2])].append(key)
    names = (f'{name} ({len(k)} tensors)' if len(k) > 1 else k[0] for name, k in modules.items())
    return ', '.join(names) or 'nothing'


@dataclass
class LoadReport:
    """What happened to each tensor when a checkpoint was loaded. It prints as a summary.

    Attributes:
        source: As in `Checkpoint`.
        kind: As in `Checkpoint`.
        loaded: The names of the weights that were copied as they were.
        resized: Position embeddings that were interpolated, truncated or extended.
        new: The model's weights that the checkpoint lacks.
        unused: The checkpoint's weights that the model lacks.
        other_image_size: Whether the checkpoint was trained at another image size.
    """

    source: str
    kind: str
    loaded: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    other_image_size: bool = False

    def __str__(self) -> str:
        groups = ('loaded', 'resized', 'new', 'unused')
        lines = [f'  {group}: {summarise_keys(getattr(self, group))}' for group in groups]
        return '\n'.join([f'Weights from {self.source} ({self.kind})', *lines])

    def summarise(self) -> str:
        """Say in one line what was loaded, and which parts start anew."""
        depths = ((key, 2 if key.startswith('backbone.') else 1) for key in self.new)
        parts = dict.fromkeys('.'.join(key.split('.')[:depth]) for key, depth in depths)
        new = f' New weights in: {", ".join(parts)}.' if parts else ''
        return f'Loaded {len(self.loaded + self.resized)} tensors of {self.source}.{new}'

    def find_mismatched(self) -> list[str]:
        """List the new and unused weights of heads whose other weights were loaded.

        A whole head that is new or unused is normal when a task starts from another's weights.
        """
        heads = {key.split('.')[0] for key in self.loaded} - {'backbone'}
        return [key for key in (*self.new, *self.unused) if key.split('.')[0] in heads]

    def require_trained(self, missing_keys: Sequence[str]) -> None:
        """Raise `InputError` if the load left any weights, `missing_keys`, at random values."""
        if missing_keys:
            raise InputError(
                f'{self.source} has no {missing_keys[0]} that fits, so it would be tested '
                'untrained. Use the config that trained it.'
            )


def _extend_rows(stored: Tensor, initial: Tensor) -> Tensor:
    """Append to `stored` the further rows that the model's `initial` value has."""
    return torch.cat([stored, initial[len(stored) :].to(stored)])


def _adapt_heads(checkpoint: Checkpoint, initial: StateDict) -> StateDict:
    """Return the checkpoint's weights, with the pooler and the VQA head fitted to the model's."""
    stored = checkpoint.state_dict
    # The same pooler belongs to the ITM head in pretraining, and to the task after that.
    for old, new in (POOLERS, POOLERS[::-1]):
        if f'{new}0.weight' in initial:
            stored = {re.sub(f'^{re.escape(old)}', new, key): v for key, v in stored.items()}
            break
    # Rows beyond the stored answer list are never read, so the model's head may be larger.
    for key in (f'{VQA_OUTPUT_LAYER}weight', f'{VQA_OUTPUT_LAYER}bias'):
        can_grow = checkpoint.metadata.get('answers') and key in stored and key in initial
        if can_grow and stored[key].shape[1:] == initial[key].shape[1:]:
            stored = {**stored, key: _extend_rows(stored[key], initial[key])}
    return stored


def _resize_embedding(key: str, stored: Tensor, initial: Tensor, as_vilt: bool) -> Tensor | None:
    """Resize a position embedding to the model's shape. Return None for any other weight."""
    is_compatible = stored.ndim == initial.ndim and stored.shape[-1:] == initial.shape[-1:]
    if not (key.endswith('.positions') and is_compatible):
        return None
    if initial.ndim == 2:  # A text's positions.
        return _extend_rows(stored[: len(initial)], initial)
    return (stretch_positions if as_vilt else resize_positions)(stored, initial.shape[:2])


def _match_weights(
    stored: StateDict, initial: StateDict, report: LoadReport, as_vilt: bool
) -> tuple[StateDict, list[str]]:
    """Fill in `report`. Return the weights to load, and the keys whose shapes do not fit."""
    weights, wrong_shapes = {}, []
    for key, tensor in initial.items():
        if key not in stored:
            report.new.append(key)
        elif stored[key].shape == tensor.shape:
            report.loaded.append(key)
            weights[key] = stored[key]
        elif (resized := _resize_embedding(key, stored[key], tensor, as_vilt)) is not None:
            report.resized.append(key)
            weights[key] = resized
        else:
            wrong_shapes.append(key)
    report.unused = [key for key in stored if key not in initial]
    return weights, wrong_shapes


def _warn_of_other_fusion(checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
    """Fine-tuning may fuse later or earlier than pretraining did, so this is no error."""
    for name in LATE_FUSION:
        stored, value = checkpoint.encoder_settings.get(name), settings.get(name)
        if (stored or None) != (value or None):
            print_log(
                f'{checkpoint.source} was trained with {name}={stored}, and the config has '
                f'{value}. Until it is fine-tuned, the model needs model.backbone.{name}={stored}.',
                logger='current',
                level=logging.WARNING,
            )


def _warn_of_mismatched_heads(report: LoadReport) -> None:
    if mismatched := report.find_mismatched():
        print_log(
            f'A head fits {report.source} only in part: one of the two lacks '
            f"{summarise_keys(mismatched)}. Match the head's config to the checkpoint's.",
            logger='current',
            level=logging.WARNING,
        )


def _warn_of_frozen_words(report: LoadReport, backbone: Any) -> None:
    if 'backbone.text_embed.words' not in report.new or backbone.pretrained_words:
        return
    if backbone.has_lora and not backbone.text_embed.words.requires_grad:
        print_log(
            f'{report.source} has no text embeddings, and they stay frozen at random values. Give '
            "a pretrained VLC, or set LoRA's trainable=['text_embed'] or pretrained_words.",
            logger='current',
            level=logging.WARNING,
        )


def _has_other_image_size(checkpoint: Checkpoint, report: LoadReport, backbone: Any) -> bool:
    if checkpoint.backbone_type != 'SigLIPEncoder' or not checkpoint.has('backbone.fusion.'):
        return 'backbone.patch_embed.positions' in report.resized
    # SigLIP's position embedding keeps its published size, so only the stored config tells.
    size = checkpoint.metadata.get('model', {}).get('backbone', {}).get('img_size')
    return bool(size) and backbone.grid_of(size) != backbone.grid


class CheckpointLoadingMixin:
    """Lets a module load any supported layout.

    It hooks into torch's `_load_from_state_dict`, so `load_state_dict`, `load_from`, `init_cfg`
    and `get_model` all behave alike.

    Attributes:
        checkpoint_prefix: What precedes this module's parameter names in a `Checkpoint`.
        load_report: The report of the last load, if there has been one.
        starts_training: Whether `init_weights` has been called, as it is before training loads its
            starting weights. New heads are then expected, and do not count as missing keys.
    """

    checkpoint_prefix = ''
    load_report: LoadReport | None = None
    starts_training = False

    def init_weights(self) -> None:
        """Initialise the weights as MMEngine does, which also loads those of `init_cfg`."""
        self.starts_training = True
        super().init_weights()  # type: ignore[misc]

    def encoder_settings(self) -> dict[str, Any]:
        """Return the backbone settings that change the output but no parameter's shape."""
        raise NotImplementedError

    def metadata_mismatches(self, fields: metadata.CheckpointMetadata) -> Iterable[str]:
        """Yield a message for each conflict between the checkpoint and the config.

        The caller puts the name of the checkpoint in front of each message.
        """
        return ()

    def _fit(self, checkpoint: Checkpoint, local_metadata: dict) -> StateDict:
        """Return a state dict for this module, or raise an `InputError` with every mismatch."""
        settings = self.encoder_settings()
        mismatches.require_backbone_type(checkpoint, settings)
        initial = self.state_dict()  # type: ignore[attr-defined]
        stores_metadata = initial.pop(metadata.KEY, None) is not None
        initial = {self.checkpoint_prefix + key: value for key, value in initial.items()}
        stored = _adapt_heads(checkpoint, initial)
        stored = adapters.fit_adapters(stored, checkpoint.adapted, initial)
        report = LoadReport(checkpoint.source, checkpoint.kind)
        as_vilt = settings.get('embedding') == 'vilt'
        weights, wrong_shapes = _match_weights(stored, initial, report, as_vilt)

        problems = [
            *mismatches.setting_mismatches(checkpoint, settings),
            *mismatches.shape_mismatches(wrong_shapes, stored, initial),
            *mismatches.key_mismatches(checkpoint, report.loaded, report.new, report.unused),
            *adapters.adapter_mismatches(checkpoint.adapted, initial),
            *self.metadata_mismatches(checkpoint.metadata),
        ]
        if problems:
            raise InputError(f'{checkpoint.source} ' + '\nIt also '.join(problems))

        if not checkpoint.vision_only and any('text_embed.' in key for key in initial):
            _warn_of_other_fusion(checkpoint, settings)
        backbone = getattr(self, 'backbone', self)
        report.other_image_size = _has_other_image_size(checkpoint, report, backbone)
        self.load_report = report
        logger = MMLogger.get_current_instance()
        logger.info(str(report), extra={'file_only': True})
        if self.starts_training:
            logger.info(report.summarise())
        _warn_of_mismatched_heads(report)
        _warn_of_frozen_words(report, backbone)
        # MMEngine warns of any missing key. A state dict that we did not read keeps torch's rules.
        if self.starts_training and 'source' in local_metadata:
            expected = set(report.new) - set(report.find_mismatched())
            weights.update({key: initial[key] for key in expected})
        weights = {key.removeprefix(self.checkpoint_prefix): v for key, v in weights.items()}
        if stores_metadata:
            weights[metadata.KEY] = metadata.pack(**checkpoint.metadata)
        return weights

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, local_metadata: dict, *args: Any
    ) -> None:
        if prefix == '':  # Inside a larger model, the weights already have that model's names.
            weights = self._fit(interpret(state_dict, local_metadata), local_metadata)
            state_dict.clear()
            state_dict.update(weights)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)  # type: ignore[misc]


def checkpoint_receiver(model: Any) -> CheckpointLoadingMixin | None:
    """Our part of `model`: a task, the backbone of another package's model, or else None."""
    parts = (model, getattr(model, 'backbone', None))
    return next((part for part in parts if isinstance(part, CheckpointLoadingMixin)), None)


def load_report_of(model: Any) -> LoadReport | None:
    """The report of the last checkpoint that our part of `model` loaded, if any."""
    return getattr(checkpoint_receiver(model), 'load_report', None)


def require_trained(model: Any, missing_keys: Sequence[str]) -> None:
    """Refuse to predict with a part that the checkpoint did not train.

    Args:
        model: One of our tasks, or another package's model on our backbone.
        missing_keys: The weights that the load did not set. Our own tasks know these already.
    """
    if hasattr(model, 'require_trained'):
        model.require_trained()
    elif (report := load_report_of(model)) is not None:
        report.require_trained(missing_keys)
