"""Converts the VLC authors' Lightning checkpoints, and ViLT's in transformers' layout.

The authors' code grew from ViLT's, so the two differ in little but their parameter names.
"""

import re

import torch

from vlc_mm.checkpoints.converters import StateDict, mae, rename_keys, select_prefix
from vlc_mm.errors import InputError

_TEXT = 'backbone.text_embed.'
_WORDS = 'text_embeddings.word_embeddings.weight'
_PREFIXES = {
    _WORDS: _TEXT + 'words',
    'text_embeddings.position_embeddings.weight': _TEXT + 'positions',
    'text_embeddings.LayerNorm': _TEXT + 'norm',
    'pooler.dense': 'pooler.0',
    'mlm_score.transform.dense': 'mlm_head.transform.0',
    'mlm_score.transform.LayerNorm': 'mlm_head.transform.2',
    'mlm_score.decoder': 'mlm_head.classifier',
    'mlm_score.bias': 'mlm_head.classifier.bias',
    'itm_score.fc': 'itm_head.classifier',
    'vqa_classifier': 'vqa_head.layers',
    'nlvr2_classifier': 'nlvr2_head.layers',
}


def is_authors(state: StateDict) -> bool:
    """Return whether these weights were saved by the VLC authors' code."""
    return _WORDS in state and 'transformer.pos_embed' in state


def is_vilt(state: StateDict) -> bool:
    """Return whether these are the weights of a ViLT in transformers' layout."""
    return f'embeddings.{_WORDS}' in state or f'vilt.embeddings.{_WORDS}' in state


def _convert_type_embeddings(state: StateDict) -> None:
    """Fold BERT's segment embedding into the positions, and split the modality table, in place."""
    segments = state.pop('text_embeddings.token_type_embeddings.weight')
    state[_TEXT + 'positions'] = state[_TEXT + 'positions'] + segments[0]  # Only the first is used.
    text, image, *second_image = state.pop('token_type_embeddings.weight')
    state[_TEXT + 'modality'], state['backbone.patch_embed.modality'] = text, image
    if second_image:  # NLVR2
        state['second_type_shift'] = second_image[0] - image


def _merge_ranking_head(state: StateDict) -> None:
    """Make the retrieval head the "match" row of the ITM head, in place.

    The "no match" row is shifted by the same amount, so ITM's probabilities do not change.
    """
    for part in ('weight', 'bias'):
        ranking, key = state.pop(f'rank_output.{part}')[0], f'itm_head.classifier.{part}'
        log_odds = state[key][1] - state[key][0] if key in state else ranking
        state[key] = torch.stack([ranking - log_odds, ranking])


def _convert(
    vision: StateDict, rest: StateDict, source: str, norm_eps: float | None
) -> tuple[StateDict, str]:
    """Convert the ViT's weights, and the `rest`, which must have the authors' names."""
    rules = {rf'^{old}\b': new for old, new in _PREFIXES.items()}
    state = rename_keys({k: v for k, v in rest.items() if not k.endswith('_ids')}, rules)
    has_ranking_head = 'rank_output.weight' in state
    try:
        _convert_type_embeddings(state)
        if has_ranking_head:
            _merge_ranking_head(state)
    except KeyError as error:
        raise InputError(f'{source} lacks {error}. Give the whole checkpoint.') from None
    if (layout := mae.find_layout(vision)) is None:
        raise InputError(f'{source} lacks the patch projection. Give the whole checkpoint.')
    state.update(mae.convert(vision, layout, source, norm_eps))
    has_head = {
        'VLCNLVR': 'nlvr2_head.layers.0.weight' in state,
        'VLCVQA': 'vqa_head.layers.0.weight' in state,
        'VLCRetrieval': has_ranking_head,
        'VLCPretraining': any(key.startswith(('mlm_head.', 'itm_head.')) for key in state),
    }
    return state, next((task for task in has_head if has_head[task]), 'VLCTask')


def convert_authors(state: StateDict, source: str) -> tuple[StateDict, str]:
    """Return the authors' weights under our names, and the class name of their task."""
    rest = {key: value for key, value in state.items() if not key.startswith('transformer.')}
    return _convert(select_prefix(state, 'transformer.'), rest, source, norm_eps=None)


def convert_vilt(state: StateDict, source: str, norm_eps: float | None) -> tuple[StateDict, str]:
    """Return ViLT's weights under our names, and the class name of their task.

    Args:
        state: The weights, in transformers' layout.
        source: The checkpoint's path or name, for messages.
        norm_eps: The LayerNorm epsilon in its config, if it has one.
    """
    state = {key.removeprefix('vilt.'): value for key, value in state.items()}
    is_vision = re.compile(r'encoder\.|layers\.|layernorm\.|embeddings\.(cls|pos|patch)').match
    vision = {key: value for key, value in state.items() if is_vision(key)}
    rest = {key.removeprefix('embeddings.'): state[key] for key in state if key not in vision}
    if 'classifier.3.weight' in rest:
        num_images = rest['classifier.0.weight'].shape[1] // rest[_WORDS].shape[1]
        if num_images > 2:
            raise InputError(f'{source} takes {num_images} images at once. Give a model of 1 or 2.')
        head = 'vqa_classifier.' if num_images == 1 else 'nlvr2_classifier.'
        rest = rename_keys(rest, {r'^classifier\.': head})
    if 'mlm_score.transform.dense.weight' in rest:  # A tied decoder is not saved.
        rest.setdefault('mlm_score.decoder.weight', rest[_WORDS])
    return _convert(vision, rest, source, norm_eps)
