"""SigLIP's tokenizer, built from its `tokenizer.json` so that sentencepiece is not needed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from vlc_mm.errors import InputError
from vlc_mm.text.tokenizer import Tokens, tokenize

_END, _UNKNOWN = '</s>', '<unk>'
_FILE = 'tokenizer.json'


class SigLIPTokenizer:
    """Tokenize texts as SigLIP does, with one extra end token at the start of each.

    The extra token stands for the whole text, as [CLS] does in BERT.

    Args:
        tokenizer_json: The parsed content of a `tokenizer.json`.
    """

    def __init__(self, tokenizer_json: dict[str, Any]) -> None:
        self._backend = Tokenizer.from_str(json.dumps(tokenizer_json))
        ids = self._backend.get_vocab()
        self.vocabulary = sorted(ids, key=ids.__getitem__)
        self.unknown_id, end_id = ids[_UNKNOWN], ids[_END]
        template = TemplateProcessing(single=f'{_END} $A {_END}', special_tokens=[(_END, end_id)])
        self._backend.post_processor = template
        self._backend.no_truncation()
        self._backend.enable_padding(pad_id=end_id, pad_token=_END)
        self._definition = json.loads(self._backend.to_str())

    @classmethod
    def load(cls, source: str) -> 'SigLIPTokenizer':
        """Load from a Hugging Face name, a folder that holds `tokenizer.json`, or that file.

        Raises:
            InputError: If the file cannot be found or is not SigLIP's.
        """
        from huggingface_hub import hf_hub_download

        path = Path(source).expanduser()
        try:
            if not path.exists():
                path = Path(hf_hub_download(source, _FILE))
            return cls(json.loads((path / _FILE if path.is_dir() else path).read_bytes()))
        except Exception as error:  # Neither library's errors have a base class of their own.
            raise InputError(
                f"{source} does not give SigLIP's {_FILE} ({type(error).__name__}). Put that "
                'file beside the weights, or name its folder in model.tokenizer.'
            ) from error

    @staticmethod
    def estimate_settings_size(vocab_size: int) -> int:
        """Estimate the bytes to reserve for `settings()` as JSON in a checkpoint."""
        return 400_000 + 48 * vocab_size  # The normalizer's table alone takes 320 kB.

    def settings(self) -> dict:
        """Return the constructor's arguments as plain data, which a checkpoint stores."""
        return {'tokenizer_json': self._definition}

    def __call__(self, texts: Sequence[str], max_length: int) -> Tokens:
        """Tokenize `texts`, each cut to `max_length` tokens."""
        return tokenize(self._backend, texts, max_length)
