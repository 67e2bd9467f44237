"""Fits a checkpoint to a model as it loads, and accounts for every tensor."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.logging import print_log
from torch import Tensor

from vlc_mm.checkpoints import description, mae
from vlc_mm.checkpoints.mae import State
from vlc_mm.errors import InputError
from vlc_mm.ops.patches import resize_positions

_ABSENT_FROM_MAE = re.compile(r'backbone\.(text_embed\.|patch_embed\.(modality|norm\.))')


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

    def __str__(self) -> str:
        groups = ('loaded', 'resized', 'new', 'unused')
        lines = [f'  {group}: {_summarise(getattr(self, group))}' for group in groups]
        return '\n'.join([f'Weights from {self.source} ({self.kind})', *lines])


def _resized(key: str, stored: Tensor, own: Tensor) -> Tensor | None:
    if not key.endswith('.positions') or (stored.ndim, stored.shape[-1]) != (
        own.ndim,
        own.shape[-1],
    ):
        return None
    if own.ndim == 3:
        return resize_positions(stored, own.shape[:2])
    return torch.cat([stored[: len(own)], own[len(stored) :].to(stored)])


def _match(stored: State, own: State, report: LoadReport) -> State:
    fitted = {}
    for key, tensor in own.items():
        if key not in stored:
            report.new.append(key)
        elif stored[key].shape == tensor.shape:
            report.loaded.append(key)
            fitted[key] = stored[key]
        elif (resized := _resized(key, stored[key], tensor)) is not None:
            report.resized.append(key)
            fitted[key] = resized
        else:
            raise InputError(
                f'{report.source} does not fit this model: {key} is {[*stored[key].shape]} there '
                f"and {[*tensor.shape]} here. Match the config's arch, patch_size and vocab_size "
                'to the checkpoint, or choose another checkpoint.'
            )
    report.unused = [key for key in stored if key not in own]
    return fitted


def _require_backbone(report: LoadReport, from_mae: bool) -> None:
    missing = [
        key
        for key in report.new
        if key.startswith('backbone.') and not (from_mae and _ABSENT_FROM_MAE.match(key))
    ]
    if missing:
        raise InputError(
            f'{report.source} lacks {len(missing)} backbone tensors, such as {missing[0]}. '
            'Give a whole MAE or vlc_mm checkpoint of the size that the config names.'
        )
    if surplus := [key for key in report.unused if key.startswith('backbone.transformer.')]:
        raise InputError(
            f'{report.source} has backbone tensors that this model has no place for, such as '
            f"{surplus[0]}. Match the config's arch to the checkpoint."
        )


class FitsCheckpoints:
    """Mixin for a model that loads any known layout, by whichever of torch's or MMEngine's ways."""

    checkpoint_prefix = ''
    load_report: LoadReport | None = None

    def encoder_settings(self) -> dict[str, Any]:
        """The settings that change what weights compute without changing their shapes."""
        raise NotImplementedError

    def _fit_checkpoint(self, state: dict, metadata: dict) -> State:
        source = metadata.get('source', 'The checkpoint')
        packed = state.pop(description.KEY, None)
        stored = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
        layout = mae.recognise(stored)
        report = LoadReport(source, layout.name if layout else description.UNDESCRIBED)
        if layout:
            stored = mae.convert(stored, layout, source, metadata.get('norm_eps'))
        elif 'patch_embed.modality' in stored:
            stored = {f'backbone.{key}': value for key, value in stored.items()}
        elif 'backbone.patch_embed.modality' not in stored:
            raise InputError(
                f'{source} is neither an MAE nor a vlc_mm checkpoint (its keys begin '
                f'{[*state][:3]}). Give one of those.'
            )
        if packed is not None:
            fields = description.unpack(packed, source)
            report.kind = fields['task']
            for name, value in self.encoder_settings().items():
                if fields['encoder'][name] != value:
                    raise InputError(
                        f'{source} was trained with {name}={fields["encoder"][name]!r}, and the '
                        f'config has {value!r}. Match model.backbone.{name} to the checkpoint.'
                    )

        own = self.state_dict()  # type: ignore[attr-defined]
        own_description = own.pop(description.KEY, None)
        fitted = _match(stored, {self.checkpoint_prefix + k: v for k, v in own.items()}, report)
        _require_backbone(report, from_mae=layout is not None)
        self.load_report = report
        print_log(str(report), logger='current')
        fitted = {key.removeprefix(self.checkpoint_prefix): value for key, value in fitted.items()}
        if own_description is not None:
            fitted[description.KEY] = own_description if packed is None else packed
        return fitted

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *rest: Any) -> None:
        if prefix == '':
            fitted = self._fit_checkpoint(state, metadata)
            state.clear()
            state.update(fitted)
        super()._load_from_state_dict(state, prefix, metadata, *rest)  # type: ignore[misc]
