"""What a Hugging Face folder says beside its weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlc_mm.errors import InputError
from vlc_mm.text import SigLIPTokenizer, WordPieceTokenizer

_PIXEL_FILES = ('preprocessor_config.json', 'processor_config.json')
_VOCABULARY_FILES = ('vocab.txt', 'tokenizer.json')
# By `model_type`.
_NEEDED = {
    'vit': _PIXEL_FILES[:1],
    'siglip': (_PIXEL_FILES[0], 'tokenizer.json'),
    'vilt': (*_PIXEL_FILES, *_VOCABULARY_FILES, 'tokenizer_config.json'),
}


def _read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_text('utf-8-sig')), dict):
            return content
    raise InputError(f'{path} is cut short or damaged. Copy it again.')


def needed_beside_config(folder: Path) -> tuple[str, ...]:
    return _NEEDED.get(_read_object(folder / 'config.json').get('model_type', ''), ())


def stated_in(folder: Path) -> dict[str, Any]:
    """config.json, with `pixels` and `tokenizer` as in a description where files give them."""
    stated, needed = _read_object(folder / 'config.json'), needed_beside_config(folder)
    for name in sorted(set(needed) & set(_PIXEL_FILES)):
        settings = _read_object(folder / name)
        settings = settings.get('image_processor', settings)
        if all(isinstance(settings.get(key), list) for key in ('image_mean', 'image_std')):
            stated['pixels'] = {
                key: [255 * value for value in settings[f'image_{key}']] for key in ('mean', 'std')
            }
    if any((folder / name).is_file() for name in set(needed) & set(_VOCABULARY_FILES)):
        kind = SigLIPTokenizer if stated['model_type'] == 'siglip' else WordPieceTokenizer
        stated['tokenizer'] = kind.load(str(folder)).settings()
    return stated
