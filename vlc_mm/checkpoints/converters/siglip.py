"""SigLIP in transformers' layout, as an untrained grounding model."""

from typing import Any

from vlc_mm.checkpoints.converters.mae import StateDict
from vlc_mm.checkpoints.metadata import CheckpointMetadata
from vlc_mm.errors import InputError

KIND = 'SigLIP'
TOWERS = 'backbone.towers.'
_SHARED_SIZES = dict(
    hidden_size=768,
    intermediate_size=3072,
    num_hidden_layers=12,
    num_attention_heads=12,
    hidden_act='gelu_pytorch_tanh',
    layer_norm_eps=1e-6,
)
# SigLIP-Base. A config.json leaves out what equals these.
_BASE: dict[str, dict[str, Any]] = {
    'text_config': dict(_SHARED_SIZES, vocab_size=32000, max_position_embeddings=64),
    'vision_config': dict(_SHARED_SIZES, image_size=224, patch_size=16),
}
# SigLIP's own map has a high background.
_UNTRAINED_HEAD = dict(activation='peaks')


def is_siglip(state: StateDict) -> bool:
    """Whether these are the weights of a `SiglipModel` with square patches and fixed positions."""
    patches = state.get('vision_model.embeddings.patch_embedding.weight')
    has_towers = {'vision_model.head.probe', 'text_model.head.weight'} <= state.keys()
    return has_towers and patches is not None and patches.ndim == 4


def tower_sizes(config: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
    """The settings of a `SiglipConfig` that matter here, with Base's for those it leaves out."""
    return {
        tower: {key: ((config or {}).get(tower) or {}).get(key, base[key]) for key in sorted(base)}
        for tower, base in _BASE.items()
    }


def convert(state: StateDict, source: str, stated: dict) -> tuple[StateDict, CheckpointMetadata]:
    """The weights in our names, and the fields of a description."""
    if not stated.get('tokenizer'):
        raise InputError(
            f'{source} holds SigLIP weights without their config.json and tokenizer.json. Give '
            'its Hugging Face name, or a folder with all three files.'
        )
    towers = tower_sizes(stated)
    backbone = dict(type='SigLIPEncoder', towers=towers, depth=0)
    backbone.update(img_size=towers['vision_config']['image_size'])
    fields = CheckpointMetadata(task='VLCGrounding', encoder={'towers': towers})
    fields['tokenizer'] = stated['tokenizer']
    fields['model'] = dict(type='VLCGrounding', backbone=backbone, head=_UNTRAINED_HEAD)
    weights = {TOWERS + key: value for key, value in state.items() if 'position_ids' not in key}
    return weights, fields


def require_nothing_new(source: str, new_weights: list[str]) -> None:
    """Refuse to predict with parts that a config adds to an untrained SigLIP."""
    if new_weights:
        raise InputError(
            f'{source} is SigLIP as published, and has no {new_weights[0]}. Train this config '
            'first, or score SigLIP itself with vlc_siglip_grounding_untrained.py.'
        )
