"""Completes a run's config with the settings that its starting checkpoint needs."""

import warnings
from typing import Any

import numpy as np
from mmengine.config import Config
from mmpretrain.registry import MODELS

from vlc_mm.checkpoints import Checkpoint, load_checkpoint
from vlc_mm.checkpoints.infer_config import fill_required_settings, has_norm_pix
from vlc_mm.checkpoints.io import can_read_checkpoint
from vlc_mm.models.backbones.staged import StagedBackbone


def get_configured_class(config: Any) -> type:
    """Return the class that a config's `type` names, or `object` if it is not registered."""
    cls = config.get('type') if isinstance(config, dict) else None
    if isinstance(cls, str):
        cls = MODELS.module_dict.get(cls.rpartition('.')[2])
    return cls if isinstance(cls, type) else object


def find_starting_checkpoint(config: Config) -> str | None:
    """Return `load_from`, or else the whole checkpoint that an `init_cfg` names."""
    sources = [config.get('load_from')]
    for init_cfg in (config.model.get('init_cfg'), config.model.backbone.get('init_cfg')):
        if isinstance(init_cfg, dict) and not init_cfg.get('prefix'):
            sources.append(init_cfg.get('checkpoint'))
    return next(filter(None, sources), None)


def _warn_of_conflict(checkpoint: Checkpoint, setting: str) -> None:
    message = f'{checkpoint.source} was trained with {setting}, and the config says otherwise.'
    warnings.warn(f'{message} To match it, give that with --cfg-options.', stacklevel=1)


def _default_normalisation(config: Config, checkpoint: Checkpoint) -> None:
    """Use the checkpoint's pixel mean and std, unless the config gives its own."""
    if not (pixels := checkpoint.metadata.get('pixels')):
        return
    # MMPretrain's configs put the preprocessor beside the model.
    in_model = config.model.get('data_preprocessor')
    preprocessor = in_model or config.get('data_preprocessor') or {}
    if not (preprocessor.get('mean') or preprocessor.get('std')):
        config.model.data_preprocessor = {'to_rgb': True, **preprocessor, **pixels}
    elif not all(np.allclose(preprocessor.get(key, 0), pixels[key], atol=0.01) for key in pixels):
        prefix = 'model.data_preprocessor' if in_model else 'data_preprocessor'
        settings = (f'{prefix}.{key}={pixels[key]}'.replace(' ', '') for key in pixels)
        _warn_of_conflict(checkpoint, ' '.join(settings))


def apply_checkpoint_defaults(config: Config) -> None:
    """Fill in, in place, the model settings that `config` omits and its checkpoint needs.

    It also drops the downloads of initial weights that the checkpoint would overwrite.
    """
    model = config.model
    backbone_class = get_configured_class(model.get('backbone'))
    if not issubclass(backbone_class, StagedBackbone):
        return
    if config.get('load_from'):
        model.backbone.pop('init_cfg', None)
    source = find_starting_checkpoint(config)
    # A checkpoint in a cloud store cannot be read lazily. Its mismatches show when it is loaded.
    if not source or not can_read_checkpoint(str(source)):
        return
    checkpoint = load_checkpoint(source)
    if not issubclass(backbone_class, MODELS.get(checkpoint.backbone_type)):
        return  # Its settings are another backbone's. Loading decides whether it fits.
    fill_required_settings(model, get_configured_class(model), checkpoint)
    if has_norm_pix(checkpoint) and model.get('mim_head') and not model.mim_head.get('norm_pix'):
        _warn_of_conflict(checkpoint, 'model.mim_head.norm_pix=True')
    _default_normalisation(config, checkpoint)
    if checkpoint.has('backbone.text_embed.'):
        model.backbone.pop('pretrained_words', None)
    if checkpoint.has('decoder.') and model.get('decoder'):
        model.decoder.pretrained = None
