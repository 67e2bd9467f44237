"""The config of the model that a checkpoint's weights belong to."""

import math
from typing import Any

from vlc_mm.checkpoints import metadata
from vlc_mm.checkpoints.checkpoint import LATE_FUSION, Checkpoint
from vlc_mm.errors import InputError

_MIM_BLOCKS = 'mim_head.transformer.blocks.'


def variant(contents: Checkpoint) -> dict[str, Any]:
    """The settings, by dotted key under `model`, without which these weights would not fit."""
    if contents.vision_only and 'embedding' not in contents.fields['encoder']:
        return {}
    pooled = contents.holds('pooler.') or contents.holds('itm_head.pooler.')
    settings = {
        **{f'backbone.{name}': value for name, value in _backbone_variant(contents).items()},
        'pooler': pooled,
        'itm_head.pooler': pooled,
        'second_type': contents.holds('second_type_shift'),
        'mlm_head.transform': contents.holds('mlm_head.transform.'),
        'mim_head.norm_pix': _has_standardised_targets(contents),
    }
    if contents.holds('vqa_head.'):
        settings['vqa_head.num_answers'] = contents.shape('vqa_head.layers.3.weight')[0]
    return {key: value for key, value in settings.items() if value}


def _late_fusion(contents: Checkpoint) -> dict[str, Any]:
    encoder = contents.fields['encoder']
    return {name: encoder[name] for name in LATE_FUSION if name in encoder}


def _backbone_variant(contents: Checkpoint) -> dict[str, Any]:
    encoder = contents.fields['encoder']
    if contents.has_towers:
        return {'towers': encoder.get('towers')}
    if contents.backbone_type == 'FrozenViTEncoder':
        return {'patch_size': _patch_size(contents)}
    normed = contents.holds('backbone.patch_embed.norm.')
    embedding = encoder.get('embedding') or ('paper' if normed else 'release')
    return dict(embedding=embedding, patch_size=_patch_size(contents), **_late_fusion(contents))


def _stated_mim_head(contents: Checkpoint) -> dict:
    return contents.fields.get('model', {}).get('mim_head') or {}


def _has_standardised_targets(contents: Checkpoint) -> bool:
    stated = contents.fields.get('norm_pix') or _stated_mim_head(contents).get('norm_pix')
    return bool(stated) and contents.holds('mim_head.')


def _patch_size(contents: Checkpoint) -> int:
    return math.isqrt(contents.shape('backbone.patch_embed.projection.weight')[1] // 3)


def _backbone(contents: Checkpoint) -> dict[str, Any]:
    if contents.backbone_type != 'VLCEncoder':
        if 'model' not in contents.fields:
            raise InputError(f'{contents.source} holds no config. Build it from its config file.')
        return metadata.storable(contents.fields['model']['backbone'])
    patch_size, grid = _patch_size(contents), contents.shape('backbone.patch_embed.positions')[:2]
    backbone = dict(type='VLCEncoder', arch=contents.arch(), patch_size=patch_size)
    backbone.update(img_size=[side * patch_size for side in grid])
    backbone.update(embedding=variant(contents).get('backbone.embedding', 'release'))
    if not contents.vision_only:
        backbone.update(_late_fusion(contents))
        backbone.update(vocab_size=contents.shape('backbone.text_embed.words')[0])
        backbone.update(max_text_length=contents.shape('backbone.text_embed.positions')[0])
    return backbone


def _pretraining_heads(contents: Checkpoint, itm_head: dict) -> dict[str, Any]:
    heads = {'itm_head': itm_head} if contents.holds('itm_head.') else {}
    if contents.holds('mlm_head.'):
        heads['mlm_head'] = dict(type='VLCMLMHead', transform=contents.holds('mlm_head.transform.'))
    if contents.holds('mim_head.'):
        width = contents.shape('mim_head.embed.weight')[0]
        usual = 16 if width == 512 else math.gcd(width, contents.arch()['heads'])
        heads['mim_head'] = dict(
            type='VLCMIMHead',
            width=width,
            depth=contents.depth(_MIM_BLOCKS),
            heads=contents.fields.get('decoder_heads') or usual,
            norm_pix=_has_standardised_targets(contents),
        )
    return heads


def infer_model(contents: Checkpoint, task: str) -> dict[str, Any]:
    """From the names and shapes of the weights. What they do not show keeps its default."""
    settings = variant(contents)
    pooler = settings.get('pooler', False)
    itm_head = dict(type='VLCITMHead', pooler=pooler)
    vqa_head = dict(num_answers=settings.get('vqa_head.num_answers'))
    parts: dict[str, dict] = {
        'VLCTask': {},
        'VLCGrounding': {},
        'VLCPretraining': _pretraining_heads(contents, itm_head),
        'VLCMatching': dict(itm_head=itm_head),
        'VLCRetrieval': dict(itm_head=itm_head),
        'VLCVQA': dict(pooler=pooler, vqa_head=vqa_head),
        'VLCNLVR': dict(pooler=pooler, second_type=settings.get('second_type', False)),
    }
    if task not in parts:
        raise InputError(
            f'{contents.source} holds no config for a {task}. Build that from its config file, '
            f'or ask for one of {[*parts]}.'
        )
    pixels = contents.fields.get('pixels')
    return dict(type=task, backbone=_backbone(contents), data_preprocessor=pixels, **parts[task])
