"""Fits a checkpoint to a model as it loads, and accounts for every tensor."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.logging import print_log
from torch import Tensor

from vlc_mm.checkpoints import metadata
from vlc_mm.checkpoints.checkpoint import LATE_FUSION, Checkpoint, backbone_type, interpret
from vlc_mm.checkpoints.converters import siglip
from vlc_mm.checkpoints.converters.mae import StateDict
from vlc_mm.errors import InputError
from vlc_mm.ops.patches import resize_positions, stretch_positions

_ABSENT_FROM_MAE = re.compile(r'backbone\.(text_embed\.|fusion\.|patch_embed\.(modality|norm\.))')
_EXAMPLE_CONFIGS = {
    'VLCEncoder': 'vlc_base_grounding_refcoco.py',
    'SigLIPEncoder': 'vlc_siglip_grounding.py',
    'FrozenViTEncoder': 'vlc_base_grounding_fast.py',
}
_BLOCKS = ('backbone.transformer.', 'backbone.fusion.')
_POOLERS = ('pooler.', 'itm_head.pooler.')
# Optional parts, the heads that read them, and the setting that builds them.
_READ_BY = {
    _POOLERS: (('itm_head.', 'vqa_head.', 'nlvr2_head.'), 'model.pooler or model.itm_head.pooler'),
    ('mlm_head.transform.',): (('mlm_head.',), 'model.mlm_head.transform'),
    ('second_type_shift',): (('nlvr2_head.',), 'model.second_type'),
}


def _summarise(keys: list[str]) -> str:
    groups = defaultdict(list)
    for key in keys:
        groups['.'.join(key.split('.')[:2])].append(key)
    names = (f'{part} ({len(k)} tensors)' if len(k) > 1 else k[0] for part, k in groups.items())
    return ', '.join(names) or 'nothing'


@dataclass
class LoadReport:
    """The names of the tensors that a load took as they were, resized, left new, or ignored."""

    source: str
    kind: str
    loaded: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    other_image_size: bool = False

    def __str__(self) -> str:
        groups = ('loaded', 'resized', 'new', 'unused')
        lines = [f'  {group}: {_summarise(getattr(self, group))}' for group in groups]
        return '\n'.join([f'Weights from {self.source} ({self.kind})', *lines])

    def require_trained(self, untouched: Sequence[str]) -> None:
        if untouched:
            raise InputError(
                f'{self.source} has no {untouched[0]} that fits, so it would be tested untrained. '
                'Use the config that trained it.'
            )


def _resized(key: str, stored: Tensor, own: Tensor, as_vilt: bool) -> Tensor | None:
    if not key.endswith('.positions') or (stored.ndim, stored.shape[-1]) != (
        own.ndim,
        own.shape[-1],
    ):
        return None
    if own.ndim == 3:
        return (stretch_positions if as_vilt else resize_positions)(stored, own.shape[:2])
    return torch.cat([stored[: len(own)], own[len(stored) :].to(stored)])


def _with_spare_answers(stored: StateDict, own: StateDict) -> StateDict:
    """Rows beyond a head's list of answers are never read, so a head may gain some."""
    keys = [key for key in own if key.startswith('vqa_head.layers.3.') and key in stored]
    fits = (k for k in keys if stored[k].shape[1:] == own[k].shape[1:])
    return stored | {
        k: torch.cat([stored[k], own[k][len(stored[k]) :].to(stored[k])]) for k in fits
    }


def _move_pooler(stored: StateDict, own: StateDict) -> StateDict:
    """One pooler serves pretraining's ITM head, and then the task's own."""
    for there, here in (_POOLERS, _POOLERS[::-1]):
        if f'{here}0.weight' in own:
            return {re.sub(f'^{re.escape(there)}', here, key): v for key, v in stored.items()}
    return stored


def _match(stored: StateDict, own: StateDict, report: LoadReport, as_vilt: bool) -> StateDict:
    stored, fitted = _move_pooler(stored, own), {}
    for key, tensor in own.items():
        if key not in stored:
            report.new.append(key)
        elif stored[key].shape == tensor.shape:
            report.loaded.append(key)
            fitted[key] = stored[key]
        elif (resized := _resized(key, stored[key], tensor, as_vilt)) is not None:
            report.resized.append(key)
            fitted[key] = resized
        elif key == 'vqa_head.layers.3.weight':
            raise InputError(
                f'{report.source} has a head of {len(stored[key])} answers, and this model one of '
                f'{len(tensor)}. Set model.vqa_head.num_answers={len(stored[key])}, and give no '
                'model.answers or the list that the checkpoint was trained with.'
            )
        else:
            raise InputError(
                f'{report.source} does not fit this model: {key} is {[*stored[key].shape]} there '
                f"and {[*tensor.shape]} here. Match the config's arch, patch_size and vocab_size "
                'to the checkpoint, or choose another checkpoint.'
            )
    report.unused = [key for key in stored if key not in own]
    return fitted


def _require_backbone(report: LoadReport, contents: Checkpoint) -> None:
    missing = [key for key in report.new if key.startswith('backbone.')]
    if contents.vision_only:
        missing = [key for key in missing if not _ABSENT_FROM_MAE.match(key)]
    elif contents.has_towers and not contents.holds('backbone.fusion.'):
        missing = [key for key in missing if key.startswith(siglip.TOWERS)]
    if missing:
        raise InputError(
            f'{report.source} lacks {len(missing)} backbone tensors, such as {missing[0]}. '
            'Give a whole checkpoint of the size that the config names.'
        )
    if surplus := [key for key in report.unused if key.startswith(_BLOCKS)]:
        raise InputError(
            f'{report.source} has backbone tensors that this model has no place for, such as '
            f"{surplus[0]}. Match the config's arch to the checkpoint."
        )


def _require_whole_heads(report: LoadReport) -> None:
    for part, (readers, setting) in _READ_BY.items():
        dropped = [key for key in report.unused if key.startswith(part)]
        if dropped and any(key.startswith(readers) for key in report.loaded):
            raise InputError(
                f'The head of {report.source} needs {dropped[0]}, which this model has no place '
                f'for. Set {setting} to True.'
            )


def _require_settings(contents: Checkpoint, own: dict[str, Any]) -> None:
    stored_type, own_type = contents.backbone_type, backbone_type(own)
    if stored_type != own_type and not (contents.vision_only and own_type == 'FrozenViTEncoder'):
        raise InputError(
            f'{contents.source} holds weights for a {stored_type}, and the config has a '
            f'{own_type}. Set model.backbone as {_EXAMPLE_CONFIGS[stored_type]} does.'
        )
    stated = dict(contents.fields['encoder'])
    if (heads := contents.fields.get('heads')) and heads != own['arch']['heads']:
        stated['arch'] = contents.arch()
    for name, value in own.items():
        if name not in LATE_FUSION and stated.get(name, value) != value:
            raise InputError(
                f'{contents.source} was trained with {name}={stated[name]!r}, and the config has '
                f'{value!r}. Match model.backbone.{name} to the checkpoint.'
            )


def _warn_of_other_fusion(contents: Checkpoint, own: dict[str, Any]) -> None:
    """Fine-tuning may fuse later or earlier than pretraining did, so this is no error."""
    for name in LATE_FUSION:
        stated, value = contents.fields['encoder'].get(name), own.get(name)
        if (stated or None) != (value or None):
            print_log(
                f'{contents.source} was trained with {name}={stated}, and the config has {value}. '
                f'Until it is fine-tuned, the model needs model.backbone.{name}={stated}.',
                logger='current',
                level=logging.WARNING,
            )


def _trained_at_other_size(contents: Checkpoint, report: LoadReport, backbone: Any) -> bool:
    if not (contents.has_towers and contents.holds('backbone.fusion.')):
        return 'backbone.patch_embed.positions' in report.resized
    # SigLIP keeps its position table at its own size, so only the stored config tells.
    size = contents.fields.get('model', {}).get('backbone', {}).get('img_size')
    return bool(size) and backbone.grid_of(size) != backbone.grid


class CheckpointLoadingMixin:
    """Mixin for a model that loads any known layout, by whichever of torch's or MMEngine's ways."""

    checkpoint_prefix = ''
    load_report: LoadReport | None = None

    def encoder_settings(self) -> dict[str, Any]:
        """The settings that change what weights compute without changing their shapes."""
        raise NotImplementedError

    def _fit(self, contents: Checkpoint) -> StateDict:
        settings, report = self.encoder_settings(), LoadReport(contents.source, contents.kind)
        _require_settings(contents, settings)
        own = self.state_dict()  # type: ignore[attr-defined]
        if not contents.vision_only and any('text_embed.' in key for key in own):
            _warn_of_other_fusion(contents, settings)
        describes_itself = own.pop(metadata.KEY, None) is not None
        own = {self.checkpoint_prefix + key: value for key, value in own.items()}
        stored = contents.weights
        if contents.fields.get('answers'):
            stored = _with_spare_answers(stored, own)
        fitted = _match(stored, own, report, settings.get('embedding') == 'vilt')
        _require_backbone(report, contents)
        _require_whole_heads(report)
        backbone = getattr(self, 'backbone', self)
        report.other_image_size = _trained_at_other_size(contents, report, backbone)
        self.load_report = report
        print_log(str(report), logger='current')
        fitted = {key.removeprefix(self.checkpoint_prefix): value for key, value in fitted.items()}
        if describes_itself:
            fitted[metadata.KEY] = metadata.pack(**contents.fields)
        return fitted

    def _load_from_state_dict(
        self, state: dict, prefix: str, local_metadata: dict, *rest: Any
    ) -> None:
        if prefix == '':
            fitted = self._fit(interpret(state, local_metadata))
            state.clear()
            state.update(fitted)
        super()._load_from_state_dict(state, prefix, local_metadata, *rest)  # type: ignore[misc]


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
