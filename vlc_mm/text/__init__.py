"""Text handling that needs no model: tokenizers, VQA answers, nouns and mirrored phrases."""

from vlc_mm.text.siglip_tokenizer import SigLIPTokenizer
from vlc_mm.text.tokenizer import Tokens, WordPieceTokenizer

__all__ = ['SigLIPTokenizer', 'Tokens', 'WordPieceTokenizer']
