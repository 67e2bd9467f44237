"""Explains why a checkpoint does not fit a model.

Each function yields every mismatch of its kind as a sentence with a remedy, so that the user can
fix them all before the next run.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from vlc_mm.checkpoints.checkpoint import LATE_FUSION, Checkpoint, backbone_type
from vlc_mm.checkpoints.converters import StateDict, siglip
from vlc_mm.errors import InputError

POOLERS = ('pooler.', 'itm_head.pooler.')
VQA_OUTPUT_LAYER = 'vqa_head.layers.3.'
_ABSENT_FROM_MAE = re.compile(r'backbone\.(text_embed\.|fusion\.|patch_embed\.(modality|norm\.))')
_EXAMPLE_CONFIGS = {
    'VLCEncoder': 'vlc_base_grounding_refcoco.py',
    'SigLIPEncoder': 'vlc_siglip_grounding.py',
    'FrozenViTEncoder': 'vlc_base_grounding_fast.py',
}
# For each optional layer: the heads that depend on it, and the setting that builds it.
_OPTIONAL_LAYERS = {
    POOLERS: (('itm_head.', 'vqa_head.', 'nlvr2_head.'), 'model.pooler or model.itm_head.pooler'),
    ('mlm_head.transform.',): (('mlm_head.',), 'model.mlm_head.transform'),
    ('second_type_shift',): (('nlvr2_head.',), 'model.second_type'),
}


def require_backbone_type(checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
    """Refuse the weights of another backbone class, for which no finer comparison makes sense."""
    stored_type, model_type = checkpoint.backbone_type, backbone_type(settings)
    is_mae_for_frozen_vit = checkpoint.vision_only and model_type == 'FrozenViTEncoder'
    if stored_type != model_type and not is_mae_for_frozen_vit:
        raise InputError(
            f'{checkpoint.source} holds weights for a {stored_type}, and the config has a '
            f'{model_type}. Set model.backbone as {_EXAMPLE_CONFIGS[stored_type]} does.'
        )


def setting_mismatches(checkpoint: Checkpoint, settings: dict[str, Any]) -> Iterator[str]:
    """Compare the checkpoint's backbone settings with the model's `settings`."""
    stored = dict(checkpoint.encoder_settings)
    heads = checkpoint.metadata.get('heads')
    if heads and heads != settings['arch']['heads']:
        stored['arch'] = checkpoint.arch()
    for name, value in settings.items():
        if name not in LATE_FUSION and stored.get(name, value) != value:
            yield (
                f'was trained with {name}={stored[name]!r}, and the config has {value!r}. Match '
                f'model.backbone.{name} to the checkpoint.'
            )


def shape_mismatches(keys: Sequence[str], stored: StateDict, expected: StateDict) -> Iterator[str]:
    """Describe the weights `keys`, whose `stored` shapes differ from the `expected` ones."""
    descriptions = Counter[str]()
    for key in keys:
        if key == f'{VQA_OUTPUT_LAYER}weight' and stored[key].shape[1] == expected[key].shape[1]:
            yield (
                f'has a head of {len(stored[key])} answers, and this model one of '
                f'{len(expected[key])}. Set model.vqa_head.num_answers={len(stored[key])}, and '
                'give no model.answers or the list that the checkpoint was trained with.'
            )
        elif key != f'{VQA_OUTPUT_LAYER}bias':
            # A weight that differs in every block is named once.
            name = re.sub(r'blocks\.\d+', 'blocks.*', key)
            shapes = f'{list(stored[key].shape)} there and {list(expected[key].shape)} here'
            descriptions[f'{name} is {shapes}'] += 1
    if descriptions:
        yield (
            f'does not fit this model in {descriptions.total()} tensor(s): '
            f"{'; '.join(descriptions)}. Match the config's arch, patch_size and vocab_size to the "
            'checkpoint, or choose another checkpoint.'
        )


def key_mismatches(
    checkpoint: Checkpoint, loaded: Sequence[str], missing: Sequence[str], unused: Sequence[str]
) -> Iterator[str]:
    """Describe the `missing` and `unused` weights that would make the `loaded` ones wrong."""
    missing = [key for key in missing if key.startswith('backbone.')]
    if checkpoint.vision_only:
        missing = [key for key in missing if not _ABSENT_FROM_MAE.match(key)]
    elif checkpoint.has(siglip.TOWERS) and not checkpoint.has('backbone.fusion.'):
        missing = [key for key in missing if key.startswith(siglip.TOWERS)]
    if missing:
        yield (
            f'lacks {len(missing)} backbone tensors, such as {missing[0]}. Give a complete '
            'checkpoint of the size that the config names.'
        )
    blocks = ('backbone.transformer.', 'backbone.fusion.')
    if surplus := [key for key in unused if key.startswith(blocks)]:
        yield (
            f'has backbone tensors that this model has no place for, such as {surplus[0]}. Match '
            "the config's arch to the checkpoint."
        )
    for layer, (heads, setting) in _OPTIONAL_LAYERS.items():
        dropped = [key for key in unused if key.startswith(layer)]
        if dropped and any(key.startswith(heads) for key in loaded):
            yield (
                f'has a head that needs {dropped[0]}, which this model has no place for. Set '
                f'{setting} to True.'
            )
