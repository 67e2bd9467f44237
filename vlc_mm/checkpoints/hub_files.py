"""Reads the settings that a Hugging Face folder keeps beside its weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlc_mm.errors import InputError
from vlc_mm.text import SigLIPTokenizer, WordPieceTokenizer

_PROCESSOR_FILES = ('preprocessor_config.json', 'processor_config.json')
_VOCABULARY_FILES = ('vocab.txt', 'tokenizer.json')
_FILES_BY_MODEL_TYPE = {
    'vit': ('preprocessor_config.json',),
    'siglip': ('preprocessor_config.json', 'tokenizer.json'),
    'vilt': (*_PROCESSOR_FILES, *_VOCABULARY_FILES, 'tokenizer_config.json'),
}


def _read_json_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_text('utf-8-sig')), dict):
            return content
    raise InputError(f'{path} is cut short or damaged. Copy it again.')


def list_companion_files(folder: Path) -> tuple[str, ...]:
    """Return the names of the other files that the model in `folder`'s config.json needs."""
    model_type = _read_json_object(folder / 'config.json').get('model_type', '')
    return _FILES_BY_MODEL_TYPE.get(model_type, ())


def read_settings(folder: Path) -> dict[str, Any]:
    """Read a Hugging Face folder's config.json, and add what its companion files say.

    Returns:
        The config, with two more entries where the files exist: `pixels`, the `mean` and `std` of
        each channel on a scale of 0 to 255, and `tokenizer`, the tokenizer's settings.
    """
    settings = _read_json_object(folder / 'config.json')
    companions = set(list_companion_files(folder))
    for name in sorted(companions & set(_PROCESSOR_FILES)):
        processor = _read_json_object(folder / name)
        processor = processor.get('image_processor', processor)
        pixels: dict = {key: processor.get(f'image_{key}') for key in ('mean', 'std')}
        if all(isinstance(values, list) for values in pixels.values()):
            settings['pixels'] = {key: [255 * value for value in pixels[key]] for key in pixels}
    if any((folder / name).is_file() for name in companions & set(_VOCABULARY_FILES)):
        tokenizer = SigLIPTokenizer if settings['model_type'] == 'siglip' else WordPieceTokenizer
        settings['tokenizer'] = tokenizer.load(str(folder)).settings()
    return settings
