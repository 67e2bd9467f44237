"""BERT's WordPiece tokenizer, and the batch of tokens that every tokenizer returns."""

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
from vlc_mm.text.odd_texts import replace_surrogates

SPECIAL_TOKENS = ('[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]')
_UNWANTED_SPACE = re.compile(r"(?:^| )##| (?=[-'/.,:;?!%)])|(?<=[-'/($]) |(?<=\d [.,:]) (?=\d)")


@dataclass(frozen=True)
class Tokens:
    """A batch of B tokenized texts on the CPU, padded to the longest, which has T tokens.

    Attributes:
        ids: `(B, T)` int64, the token ids. Each row starts with [CLS] or its equivalent.
        mask: `(B, T)` bool, False on padding.
        word_ids: `(B, T)` int64, the index of the word that each token belongs to, or -1 for
            [CLS], [SEP] and padding.
        offsets: `(B, T, 2)` int64, each token's start and end in its text, in characters.
        truncated: The indices of the texts that were too long and were cut.
    """

    ids: Tensor
    mask: Tensor
    word_ids: Tensor
    offsets: Tensor
    truncated: list[int]


def tokenize(backend: Any, texts: Sequence[str], max_length: int) -> Tokens:
    """Tokenize a batch of texts.

    Args:
        backend: A tokenizer of the `tokenizers` library, with padding enabled.
        texts: The texts.
        max_length: Longer texts are cut to this many tokens, special tokens included.
    """
    backend.enable_truncation(max_length)
    encodings = backend.encode_batch([replace_surrogates(text) for text in texts])

    def to_tensor(rows: list) -> Tensor:
        return torch.from_numpy(np.array(rows, dtype=np.int64))

    return Tokens(
        ids=to_tensor([e.ids for e in encodings]),
        mask=to_tensor([e.attention_mask for e in encodings]).bool(),
        word_ids=to_tensor([[-1 if w is None else w for w in e.word_ids] for e in encodings]),
        offsets=to_tensor([e.offsets for e in encodings]),
        truncated=[index for index, e in enumerate(encodings) if e.overflowing],
    )


class WordPieceTokenizer:
    """BERT's tokenizer, defined by two plain values so that a checkpoint can carry it.

    Args:
        vocabulary: The tokens, in the order of their ids. They must include `SPECIAL_TOKENS`.
        lowercase: Whether to lower-case texts and strip their accents.
    """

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
        """Load from a Hugging Face name or folder, or from a `vocab.txt` or its folder.

        A bare `vocab.txt` is taken to be uncased.

        Raises:
            InputError: If the tokenizer cannot be loaded, or lacks BERT's special tokens.
        """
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
    def estimate_settings_size(vocab_size: int) -> int:
        """Estimate the bytes to reserve for `settings()` as JSON in a checkpoint."""
        return 16 * vocab_size

    def settings(self) -> dict:
        """Return the constructor's arguments as plain data, which a checkpoint stores."""
        return {'vocabulary': self.vocabulary, 'lowercase': self.lowercase}

    def convert_tokens_to_ids(self, *tokens: str) -> list[int]:
        """Return the id of each token, which must be in the vocabulary."""
        return [self._backend.token_to_id(token) for token in tokens]

    def decode(self, ids: Sequence[int]) -> str:
        """Turn token ids back into text, leaving out special tokens.

        WordPiece does not record spacing, so punctuation is spaced as it usually is in English.
        """
        tokens = (self.vocabulary[index] for index in ids)
        text = ' '.join(token for token in tokens if token not in SPECIAL_TOKENS)
        return _UNWANTED_SPACE.sub('', text)

    def __call__(self, texts: Sequence[str], max_length: int) -> Tokens:
        """Tokenize `texts`, each cut to `max_length` tokens."""
        return tokenize(self._backend, texts, max_length)


def _load_with_transformers(source: str) -> tuple[list[str], bool]:
    """Return a Hugging Face tokenizer's vocabulary, and whether it lower-cases texts."""
    from transformers import AutoTokenizer

    remedy = (
        'Set model.tokenizer to a Hugging Face name or, on a node with no network, to a folder '
        'that holds vocab.txt.'
    )
    if source.endswith('.txt'):
        raise InputError(f'The vocabulary {source} does not exist. {remedy}')
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f'The tokenizer {source} cannot be loaded ({reason}) {remedy}') from error
    ids = tokenizer.get_vocab()
    return sorted(ids, key=ids.__getitem__), bool(getattr(tokenizer, 'do_lower_case', True))
