"""Text handling that needs no model."""

from vlc_mm.text.tokenizer import Tokens, WordPieceTokenizer

__all__ = ['Tokens', 'WordPieceTokenizer']
