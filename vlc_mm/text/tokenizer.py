"""BERT's WordPiece tokenizer, reduced to what a checkpoint can carry: a vocabulary and a flag."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import BertWordPieceTokenizer
from torch import Tensor

from vlc_mm.errors import InputError

SPECIAL_TOKENS = ('[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]')
_NO_SPACE = re.compile(r"(?:^| )##| (?=[-'/.,:;?!%)])|(?<=[-'/($]) |(?<=\d [.,:]) (?=\d)")


@dataclass(frozen=True)
class Tokens:
    """A batch of texts, padded to its longest.

    Attributes:
        ids: `(B, T)`, [CLS] first.
        mask: `(B, T)`, false on padding.
        word_ids: `(B, T)`, each token's word, and -1 for [CLS], [SEP] and padding.
        offsets: `(B, T, 2)`, each token's start and end in characters.
        truncated: The indices of the texts that were too long.
    """

    ids: Tensor
    mask: Tensor
    word_ids: Tensor
    offsets: Tensor
    truncated: list[int]


def tokenize(backend: Any, texts: Sequence[str], max_length: int) -> Tokens:
    """Run a tokenizer of the `tokenizers` library that pads its batches."""
    backend.enable_truncation(max_length)
    encodings = backend.encode_batch(list(texts))

    def stacked(rows: list) -> Tensor:
        return torch.from_numpy(np.array(rows, dtype=np.int64))

    return Tokens(
        ids=stacked([e.ids for e in encodings]),
        mask=stacked([e.attention_mask for e in encodings]).bool(),
        word_ids=stacked([[-1 if w is None else w for w in e.word_ids] for e in encodings]),
        offsets=stacked([e.offsets for e in encodings]),
        truncated=[index for index, e in enumerate(encodings) if e.overflowing],
    )


class WordPieceTokenizer:
    def __init__(self, vocabulary: Sequence[str], lowercase: bool = True) -> None:
        self.vocabulary = list(vocabulary)
        self.lowercase = lowercase
        ids = {token: index for index, token in enumerate(vocabulary)}
        self.mask_id = ids['[MASK]']
        self.unknown_id = ids['[UNK]']
        self._backend = BertWordPieceTokenizer(ids, lowercase=lowercase)
        self._backend.enable_padding(pad_id=ids['[PAD]'])

    @classmethod
    def load(cls, source: str) -> 'WordPieceTokenizer':
        """Load a Hugging Face name or folder, a folder with `vocab.txt` alone, or such a file."""
        path = Path(source).expanduser()
        if path.is_dir() and not any(path.glob('tokenizer*.json')):
            path = path / 'vocab.txt'
        if path.is_file():
            lines = path.read_text('utf-8-sig', errors='replace').rstrip('\n').split('\n')
            vocabulary, lowercase = [line.rstrip() for line in lines], True
        else:
            vocabulary, lowercase = _load_with_transformers(str(path))
        if missing := [token for token in SPECIAL_TOKENS if token not in vocabulary]:
            raise InputError(
                f'The vocabulary of {source} lacks {", ".join(missing)}. '
                'Set model.tokenizer to a BERT-style WordPiece tokenizer.'
            )
        return cls(vocabulary, lowercase)

    @staticmethod
    def room(vocab_size: int) -> int:
        """Bytes that are enough for `settings` as JSON."""
        return 16 * vocab_size

    def settings(self) -> dict:
        """The constructor's arguments."""
        return {'vocabulary': self.vocabulary, 'lowercase': self.lowercase}

    def ids_of(self, *tokens: str) -> list[int]:
        return [self._backend.token_to_id(token) for token in tokens]

    def decode(self, ids: Sequence[int]) -> str:
        """WordPiece forgets spacing, so marks join their neighbours as they do in most phrases."""
        tokens = (self.vocabulary[index] for index in ids)
        text = ' '.join(token for token in tokens if token not in SPECIAL_TOKENS)
        return _NO_SPACE.sub('', text)

    def __call__(self, texts: Sequence[str], max_length: int) -> Tokens:
        return tokenize(self._backend, texts, max_length)


def _load_with_transformers(source: str) -> tuple[list[str], bool]:
    from transformers import AutoTokenizer

    remedy = (
        'Set model.tokenizer to a Hugging Face name or, on a node with no network, to a folder '
        'that holds vocab.txt.'
    )
    if source.endswith('.txt'):
        raise InputError(f'The vocabulary {source} does not exist. {remedy}')
    try:
        loaded = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f'The tokenizer {source} cannot be loaded ({reason}) {remedy}') from error
    ids = loaded.get_vocab()
    return sorted(ids, key=ids.__getitem__), bool(getattr(loaded, 'do_lower_case', True))
