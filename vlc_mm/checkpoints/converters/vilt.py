"""The VLC authors' Lightning checkpoints, and ViLT's in transformers' layout, renamed to ours.

VLC's code grew from ViLT's, so the two differ in little but names.
"""

import re

import torch

from vlc_mm.checkpoints.converters import mae
from vlc_mm.checkpoints.converters.mae import StateDict
from vlc_mm.errors import InputError

_TEXT = 'backbone.text_embed.'
_NAMES = {
    'text_embeddings.word_embeddings.weight': _TEXT + 'words',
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
_WORDS = 'text_embeddings.word_embeddings.weight'


def is_authors(state: StateDict) -> bool:
    return _WORDS in state and 'transformer.pos_embed' in state


def is_vilt(state: StateDict) -> bool:
    return f'embeddings.{_WORDS}' in state or f'vilt.embeddings.{_WORDS}' in state


def _renamed(key: str) -> str:
    for theirs, ours in _NAMES.items():
        if key == theirs or key.startswith(f'{theirs}.'):
            return ours + key.removeprefix(theirs)
    return key


def _fold_types(state: StateDict) -> None:
    """Every token is of BERT's first segment, so that row joins the positions."""
    segments = state.pop('text_embeddings.token_type_embeddings.weight')
    state[_TEXT + 'positions'] = state[_TEXT + 'positions'] + segments[0]
    text, image, *more = state.pop('token_type_embeddings.weight')
    state[_TEXT + 'modality'], state['backbone.patch_embed.modality'] = text, image
    if more:
        state['second_type_shift'] = more[0] - image


def _fold_ranker(state: StateDict) -> None:
    """The ranker becomes ITM's "match" row. The other row moves with it, which keeps ITM's odds."""
    for part in ('weight', 'bias'):
        ranker, key = state.pop(f'rank_output.{part}')[0], f'itm_head.classifier.{part}'
        odds = state[key][1] - state[key][0] if key in state else ranker
        state[key] = torch.stack([ranker - odds, ranker])


def _convert(
    vision: StateDict, rest: StateDict, source: str, eps: float | None
) -> tuple[StateDict, str]:
    layout = mae.recognise(vision)
    state = {_renamed(key): value for key, value in rest.items() if not key.endswith('_ids')}
    ranks = 'rank_output.weight' in state
    try:
        _fold_types(state)
        if ranks:
            _fold_ranker(state)
        if layout is None:
            raise KeyError('the patch projection')
    except KeyError as error:
        raise InputError(f'{source} lacks {error}. Give the whole checkpoint.') from None
    state.update(mae.convert(vision, layout, source, eps))
    tasks = {
        'VLCNLVR': 'nlvr2_head.layers.0.weight' in state,
        'VLCVQA': 'vqa_head.layers.0.weight' in state,
        'VLCRetrieval': ranks,
        'VLCPretraining': any(key.startswith(('mlm_head.', 'itm_head.')) for key in state),
    }
    return state, next((task for task, held in tasks.items() if held), 'VLCTask')


def convert_authors(state: StateDict, source: str) -> tuple[StateDict, str]:
    """The weights, and the task that they are for."""
    prefix = 'transformer.'
    vision = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
    rest = {key: value for key, value in state.items() if not key.startswith(prefix)}
    return _convert(vision, rest, source, None)


def convert_vilt(state: StateDict, source: str, norm_eps: float | None) -> tuple[StateDict, str]:
    """The weights, and the task that they are for."""
    state = {key.removeprefix('vilt.'): value for key, value in state.items()}
    is_vision = re.compile(r'encoder\.|layers\.|layernorm\.|embeddings\.(cls|pos|patch)').match
    vision = {key: value for key, value in state.items() if is_vision(key)}
    rest = {k.removeprefix('embeddings.'): v for k, v in state.items() if k not in vision}
    if 'classifier.3.weight' in rest:
        images = rest['classifier.0.weight'].shape[1] // rest[_WORDS].shape[1]
        if images > 2:
            raise InputError(
                f'{source} classifies {images} images at once. Give a model of 1 or 2.'
            )
        head = 'vqa_' if images == 1 else 'nlvr2_'
        rest = {head * key.startswith('classifier.') + key: value for key, value in rest.items()}
    if 'mlm_score.transform.dense.weight' in rest:  # A tied decoder is not saved.
        rest.setdefault('mlm_score.decoder.weight', rest[_WORDS])
    return _convert(vision, rest, source, norm_eps)
