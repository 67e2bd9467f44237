"""Fills in what a config leaves unsaid and its checkpoint needs."""

import inspect
import warnings
from functools import reduce
from typing import Any

import numpy as np
from mmengine.config import Config
from mmpretrain.registry import MODELS

from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.checkpoints.checkpoint import Checkpoint, contents_of
from vlc_mm.checkpoints.infer_config import variant
from vlc_mm.checkpoints.io import can_read_checkpoint
from vlc_mm.models import VLCPretraining
from vlc_mm.models.backbones.staged import StagedBackbone


def _class_of(config: Any) -> type:
    kind = config.get('type') if isinstance(config, dict) else None
    found = MODELS.module_dict.get(kind.rpartition('.')[2]) if isinstance(kind, str) else kind
    return found if isinstance(found, type) else object


def _arguments(task: type) -> set[str]:
    constructors = (vars(each).get('__init__') for each in task.__mro__)
    return {name for c in filter(None, constructors) for name in inspect.signature(c).parameters}


def _source(config: Config) -> str | None:
    starts = (part.get('init_cfg') for part in (config.model, config.model.backbone))
    whole = (s.get('checkpoint') for s in starts if isinstance(s, dict) and not s.get('prefix'))
    return config.get('load_from') or next(filter(None, whole), None)


def _warn(contents: Checkpoint, setting: str) -> None:
    message = f'{contents.source} was trained with {setting}, and the config says otherwise.'
    warnings.warn(f'{message} To match it, give that with --cfg-options.', stacklevel=1)


def _follow_pixels(config: Config, contents: Checkpoint) -> None:
    if not (pixels := contents.fields.get('pixels')):
        return
    own = config.model.get('data_preprocessor')
    stated = own or config.get('data_preprocessor') or {}
    if not (stated.get('mean') or stated.get('std')):
        config.model.data_preprocessor = {'to_rgb': True, **stated, **pixels}
    elif not all(np.allclose(stated.get(key, 0), pixels[key], atol=0.01) for key in pixels):
        prefix = 'model.' * bool(own) + 'data_preprocessor'
        settings = (f'{prefix}.{key}={pixels[key]}'.replace(' ', '') for key in pixels)
        _warn(contents, ' '.join(settings))


def apply_checkpoint_defaults(config: Config) -> None:
    """The authors' and ViLT's weights need embeddings and heads that are not our defaults."""
    model = config.model
    backbone = _class_of(model.get('backbone'))
    if not issubclass(backbone, StagedBackbone) or not (source := _source(config)):
        return
    if config.get('load_from'):
        # They would be fetched only to be overwritten.
        model.backbone.pop('init_cfg', None)
    # A cloud store's loader has no lazy reading; there, a mismatch is reported as it loads.
    if not can_read_checkpoint(str(source)):
        return
    contents, task = contents_of(read_checkpoint(source, lazily=True)), _class_of(model)
    if not issubclass(backbone, MODELS.get(contents.backbone_type)):
        return  # Its settings are another backbone's. The model judges it as it loads.
    for key, value in variant(contents).items():
        *parts, name = key.split('.')
        # In pretraining, a head that is not named is not wanted.
        dropped = parts and issubclass(task, VLCPretraining) and not model.get(parts[0])
        if key.split('.')[0] in _arguments(task) and not dropped:
            if parts and model.get(parts[0]) is None:
                model[parts[0]] = {}
            used = reduce(lambda node, part: node[part], parts, model).setdefault(name, value)
            if name == 'norm_pix' and not used:
                _warn(contents, f'model.{key}={value}')
    _follow_pixels(config, contents)
    if contents.holds('backbone.text_embed.'):
        model.backbone.pop('pretrained_words', None)
    if contents.holds('decoder.') and model.get('decoder'):
        model.decoder.pretrained = None
