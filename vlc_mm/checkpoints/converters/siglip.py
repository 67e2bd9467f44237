"""Converts SigLIP in transformers' layout to a grounding model that has not been fine-tuned."""

from typing import Any

from vlc_mm.checkpoints.converters import StateDict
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
# SigLIP-Base's settings. A config.json omits those that have these values.
_BASE: dict[str, dict[str, Any]] = {
    'text_config': dict(_SHARED_SIZES, vocab_size=32000, max_position_embeddings=64),
    'vision_config': dict(_SHARED_SIZES, image_size=224, patch_size=16),
}


def is_siglip(state: StateDict) -> bool:
    """Return whether these are the weights of a `SiglipModel` with a fixed grid of patches."""
    patches = state.get('vision_model.embeddings.patch_embedding.weight')
    has_towers = {'vision_model.head.probe', 'text_model.head.weight'} <= state.keys()
    return has_towers and patches is not None and patches.ndim == 4


def resolve_tower_sizes(config: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Return the settings of each tower in a `SiglipConfig` dict. Missing ones are Base's."""
    sizes = {}
    for tower, defaults in _BASE.items():
        settings = (config or {}).get(tower) or {}
        sizes[tower] = {key: settings.get(key, defaults[key]) for key in sorted(defaults)}
    return sizes


def convert(state: StateDict, source: str, config: dict) -> tuple[StateDict, CheckpointMetadata]:
    """Return the weights under our names, and the metadata of a `VLCGrounding` that uses them.

    Args:
        state: The weights of a `SiglipModel`.
        source: The checkpoint's path or name, for messages.
        config: Its config.json, with the tokenizer's settings under 'tokenizer'.
    """
    if not config.get('tokenizer'):
        raise InputError(
            f'{source} holds SigLIP weights without their config.json and tokenizer.json. Give '
            'its Hugging Face name, or a folder with all three files.'
        )
    towers = resolve_tower_sizes(config)
    image_size = towers['vision_config']['image_size']
    backbone = dict(type='SigLIPEncoder', towers=towers, depth=0, img_size=image_size)
    metadata = CheckpointMetadata(task='VLCGrounding', encoder={'towers': towers})
    metadata['tokenizer'] = config['tokenizer']
    # Before fine-tuning, SigLIP's heat map is high even on the background, so only peaks count.
    metadata['model'] = dict(type='VLCGrounding', backbone=backbone, head=dict(activation='peaks'))
    return {TOWERS + key: state[key] for key in state if 'position_ids' not in key}, metadata


def require_no_new_weights(source: str, new_weights: list[str]) -> None:
    """Raise `InputError` if a config adds `new_weights` to SigLIP, since nothing trained them."""
    if new_weights:
        raise InputError(
            f'{source} is SigLIP as published, and has no {new_weights[0]}. Train this config '
            'first, or score SigLIP itself with vlc_siglip_grounding_untrained.py.'
        )
