"""Model settings that can be read from the names and shapes of a checkpoint's weights.

They only fill gaps: a stored config, or the user's, always wins.
"""

import inspect
import math
from typing import Any

from vlc_mm.checkpoints.checkpoint import LATE_FUSION, Checkpoint
from vlc_mm.errors import InputError


def constructor_arguments(model_class: type) -> set[str]:
    """Return the argument names of a class's constructor, and of its base classes' ones."""
    constructors = (vars(base).get('__init__') for base in model_class.__mro__)
    return {name for init in constructors if init for name in inspect.signature(init).parameters}


def has_norm_pix(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint has an MIM decoder that predicts standardised patches."""
    mim_head = checkpoint.metadata.get('model', {}).get('mim_head') or {}
    norm_pix = checkpoint.metadata.get('norm_pix') or mim_head.get('norm_pix')
    return bool(norm_pix) and checkpoint.has('mim_head.')


def _backbone_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    stored = checkpoint.encoder_settings
    if checkpoint.backbone_type == 'SigLIPEncoder':
        return {'towers': stored.get('towers')}
    patch_size = math.isqrt(checkpoint.shape('backbone.patch_embed.projection.weight')[1] // 3)
    if checkpoint.backbone_type == 'FrozenViTEncoder':
        return {'patch_size': patch_size}
    embedding = 'paper' if checkpoint.has('backbone.patch_embed.norm.') else 'release'
    late_fusion = {name: stored[name] for name in LATE_FUSION if name in stored}
    return dict(embedding=stored.get('embedding', embedding), patch_size=patch_size, **late_fusion)


def _required_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings without which the weights would not fit, by dotted key under `model`."""
    if checkpoint.vision_only and 'embedding' not in checkpoint.encoder_settings:
        return {}  # MAE and ViT initialise any variant of the encoder.
    has_pooler = checkpoint.has('pooler.') or checkpoint.has('itm_head.pooler.')
    settings = {
        **{f'backbone.{name}': value for name, value in _backbone_settings(checkpoint).items()},
        'pooler': has_pooler,
        'itm_head.pooler': has_pooler,
        'second_type': checkpoint.has('second_type_shift'),
        'mlm_head.transform': checkpoint.has('mlm_head.transform.'),
        'mim_head.norm_pix': has_norm_pix(checkpoint),
    }
    if checkpoint.has('vqa_head.'):
        settings['vqa_head.num_answers'] = checkpoint.shape('vqa_head.layers.3.weight')[0]
    return {key: value for key, value in settings.items() if value}


def _fill_lora_trainable(backbone: dict, checkpoint: Checkpoint) -> None:
    """Let the text embeddings learn under LoRA if the weights have none, also after a resume."""
    lora = backbone.get('lora')
    if not isinstance(lora, dict) or not str(backbone.get('type')).endswith('VLCEncoder'):
        return
    stored = checkpoint.metadata.get('model', {}).get('backbone', {}).get('lora') or {}
    if checkpoint.vision_only:
        lora.setdefault('trainable', ['text_embed'])
    elif 'trainable' in stored:
        lora.setdefault('trainable', stored['trainable'])


def fill_required_settings(config: dict, model_class: type, checkpoint: Checkpoint) -> None:
    """Add to a model's config, in place, the settings that it omits and the weights need.

    The VLC authors' and ViLT's weights, for example, need a pooler, which is off by default.
    Settings that `model_class` does not take are skipped.
    """
    _fill_lora_trainable(config.get('backbone') or {}, checkpoint)
    arguments = constructor_arguments(model_class)
    has_optional_heads = getattr(model_class, 'has_optional_heads', False)
    for key, value in _required_settings(checkpoint).items():
        argument, _, name = key.partition('.')
        if argument not in arguments:
            continue
        if not name:
            config.setdefault(argument, value)
        elif config.get(argument) or not has_optional_heads:
            config[argument] = {name: value, **(config.get(argument) or {})}


def infer_backbone_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the config of the `VLCEncoder` that fits the weights."""
    if checkpoint.backbone_type != 'VLCEncoder':
        raise InputError(f'{checkpoint.source} holds no config. Build it from its config file.')
    config = dict(type='VLCEncoder', arch=checkpoint.arch(), **_backbone_settings(checkpoint))
    grid = checkpoint.shape('backbone.patch_embed.positions')[:2]
    config['img_size'] = [side * config['patch_size'] for side in grid]
    if not checkpoint.vision_only:
        config['vocab_size'] = checkpoint.shape('backbone.text_embed.words')[0]
        config['max_text_length'] = checkpoint.shape('backbone.text_embed.positions')[0]
    return config
