"""A pretrained BERT in transformers' layout, renamed for the answer decoder."""

import re

import torch

from vlc_mm.checkpoints.converters.mae import StateDict

_NAMES = {
    r'^bert\.': '',
    r'\.gamma$': '.weight',
    r'\.beta$': '.bias',
    r'^embeddings\.word_embeddings\.weight': 'embed.words',
    r'^embeddings\.position_embeddings\.weight': 'embed.positions',
    r'^embeddings\.token_type_embeddings\.weight': 'embed.modality',
    r'^embeddings\.LayerNorm': 'embed.norm',
    r'^encoder\.layer': 'layers',
    r'\.attention\.': '.own.',
    r'\.crossattention\.': '.cross.',
    r'(own|cross)\.self\.': r'\1.',
    r'(own|cross)\.output\.dense': r'\1.proj',
    r'(own|cross)\.output\.LayerNorm': r'\1.norm',
    r'intermediate\.dense': 'fc1',
    r'output\.dense': 'fc2',
    r'output\.LayerNorm': 'norm',
    r'^cls\.predictions\.transform\.dense': 'transform.0',
    r'^cls\.predictions\.transform\.LayerNorm': 'transform.2',
    r'^cls\.predictions\.bias': 'word_bias',
}


def convert(state: dict) -> StateDict:
    renamed = {}
    for key, value in state.items():
        for theirs, ours in _NAMES.items():
            key = re.sub(theirs, ours, key)
        if isinstance(value, torch.Tensor):
            renamed[key] = value[0] if key == 'embed.modality' else value
    return renamed
