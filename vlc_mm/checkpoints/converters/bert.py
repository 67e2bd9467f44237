"""Converts a BERT in transformers' layout, to initialise an answer decoder or text embeddings."""

from torch import Tensor

from vlc_mm.checkpoints.converters import StateDict, rename_keys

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
    """Return BERT's tensors under the answer decoder's names. Other entries are dropped."""
    weights = rename_keys({k: v for k, v in state.items() if isinstance(v, Tensor)}, _NAMES)
    if 'embed.modality' in weights:  # All our tokens belong to BERT's first segment.
        weights['embed.modality'] = weights['embed.modality'][0]
    return weights
