"""Builds a model from a checkpoint alone. Inference, export and analysis all come through here."""

import re
from os import PathLike
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS

from vlc_mm.checkpoints import infer_config
from vlc_mm.checkpoints.checkpoint import Checkpoint, load_checkpoint
from vlc_mm.checkpoints.loading import require_trained
from vlc_mm.checkpoints.metadata import storable
from vlc_mm.config_tree import nested_dicts
from vlc_mm.errors import InputError

_SAFE_OPENMMLAB_TYPES = (
    *('ImageClassifier', 'ClsDataPreprocessor', 'GlobalAveragePooling', 'LinearClsHead'),
    *('MultiLabelLinearClsHead', 'CrossEntropyLoss', 'LabelSmoothLoss', 'BN', 'GN'),
)
# Every task gives these arguments the same meaning, as it does those that end with `_head`.
_COMMON_ARGUMENTS = ('backbone', 'tokenizer', 'data_preprocessor')


def _require_safe_types(config: dict, source: str) -> None:
    """A `type` may be any import path, and some OpenMMLab classes download and run code."""
    for module_config in nested_dicts(config):
        if 'type' not in module_config:
            continue
        name = re.sub(r'^(mmpretrain|vlc_mm)\.', '', str(module_config['type']))
        package = getattr(MODELS.module_dict.get(name), '__module__', 'mmengine').split('.')[0]
        if package in ('mmengine', 'mmpretrain') and name not in _SAFE_OPENMMLAB_TYPES:
            raise InputError(
                f'{source} names a {name}, which is not registered, or not known to be safe to '
                'build from a checkpoint. If the class is yours, import its module first (on the '
                'command line, --custom-imports MODULE). Otherwise build the model from its config.'
            )


def _config_for_task(checkpoint: Checkpoint, task: str, stored: dict) -> dict[str, Any]:
    """Take what `task` shares with the `stored` config, and infer the rest from the weights."""
    task_class = MODELS.module_dict.get(task)
    if not hasattr(task_class, 'infer_arguments'):
        raise InputError(
            f'{checkpoint.source} holds no config for a {task}. Build that from its config file, '
            'or name a registered subclass of VLCTask.'
        )
    config = Config(dict(type=task, data_preprocessor=checkpoint.metadata.get('pixels') or {}))
    config.merge_from_dict(task_class.infer_arguments(checkpoint))
    # A classifier's backbone and preprocessor have other interfaces than a task's.
    if 'backbone' in stored and checkpoint.metadata.get('task') != 'VLCBackbone':
        for name in infer_config.constructor_arguments(task_class) & stored.keys():
            if stored[name] and (name in _COMMON_ARGUMENTS or name.endswith('_head')):
                config.merge_from_dict({name: stored[name]})
    else:
        config.backbone = infer_config.infer_backbone_config(checkpoint)
    infer_config.fill_required_settings(config, task_class, checkpoint)
    return config.to_dict()


def model_config(checkpoint: Checkpoint, task: str | None = None) -> dict[str, Any]:
    """Return the config of the checkpoint's own model, or of the class `task` on its weights.

    The stored config wins wherever there is one. Only its gaps are inferred from tensor shapes.
    """
    config = storable(checkpoint.metadata.get('model', {}))
    if checkpoint.adapted:  # The plain model takes the merged weights, and is faster.
        config.get('backbone', {}).pop('lora', None)
    stored_task = str(config.get('type')).rpartition('.')[2]
    if not config or task not in (None, stored_task):
        default_task = checkpoint.metadata.get('task', 'VLCTask').replace('VLCBackbone', 'VLCTask')
        config = _config_for_task(checkpoint, task or default_task, config)
    _require_safe_types(config, checkpoint.source)
    return config


def build_model(
    checkpoint: Checkpoint, task: str | None, overrides: dict[str, Any], strict: bool = True
) -> Any:
    """Build a checkpoint's model on the CPU, load its weights, and put it in eval mode.

    Args:
        checkpoint: The result of `load_checkpoint`.
        task: The name of the class to build, or None for the checkpoint's own.
        overrides: Arguments of the model, by name or dotted key. A dict is merged.
        strict: Refuse a model with parts that the checkpoint did not train.
    """
    config = Config(model_config(checkpoint, task))
    # Building draws random initial weights, which must not advance the caller's generator.
    with DefaultScope.overwrite_default_scope('mmpretrain'), torch.random.fork_rng([]):
        try:
            config.merge_from_dict(overrides)
            model = MODELS.build(config.to_dict())
        except (TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f'The model of {checkpoint.source} cannot be built ({error}). Check the options '
                'given, or upgrade vlc_mm.'
            ) from error
    missing_keys = model.load_state_dict(checkpoint.raw_state_dict, strict=False).missing_keys
    # The bare encoder is allowed MAE's weights, which leave its text embeddings untrained.
    if strict and config.type != 'VLCTask':
        require_trained(model, missing_keys)
    return model.eval()


def load_model(
    path: str | PathLike, task: str | None = None, device: str = 'cpu', **options: Any
) -> Any:
    """Load a model from a checkpoint, and put it in eval mode.

    The model is built from the config stored in the checkpoint. If there is none, the config is
    inferred from the shapes of the weights. No code from the file is run. If a pickled checkpoint
    contains a custom class that you trust, first pass the class to
    `torch.serialization.add_safe_globals` (torch 2.4 or later).

    MAE and ViT weights have no trained text embeddings, so call `model.encode(images)` without a
    text. A classification checkpoint loads as MMPretrain's `ImageClassifier`.

    Args:
        path: A file, a work directory, a URL, a Hugging Face name or folder, or an MMPretrain model
            name. The weights can come from vlc_mm, the VLC authors, ViLT, SigLIP, MAE or ViT. A
            SigLIP folder needs `config.json` and `tokenizer.json` next to the weights.
        task: The name of the model class to build, such as 'VLCMatching'. Set this to use a
            different head of the checkpoint. 'VLCTask' loads only the encoder. The default is the
            class that was trained.
        device: The device to move the model to.
        **options: Arguments of the model, such as `answers` or `tokenizer`. A dict argument is
            merged into the corresponding dict in the checkpoint's config.

    Returns:
        The model, which is a `torch.nn.Module`.

    Raises:
        InputError: If the checkpoint is missing, damaged or unsupported, or if it has no trained
            weights for some part of the model.
    """
    return build_model(load_checkpoint(path), task, options).to(device)
