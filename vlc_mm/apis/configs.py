"""Loads a config as the commands do."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.config import Config

from vlc_mm.errors import InputError

LOADERS = ('train_dataloader', 'val_dataloader', 'test_dataloader')
_SIZE_ARGUMENTS = {
    'StretchImage': 'size',
    'ResizeEdge': 'scale',
    'RandomCrop': 'crop_size',
    'CenterCrop': 'crop_size',
}


def _nested_dicts(node: Any) -> Iterator[dict]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _nested_dicts(child)


def _spread(config: Config, options: dict) -> None:
    """Carry `data_root` and `image_size` to where they are used: MMEngine changes only the name."""
    parts = list(_nested_dicts([config.get(name) for name in LOADERS]))
    if 'data_root' in options:
        for part in parts:
            if 'data_root' in part and part['data_root'] == config.get(
                'data_root', part['data_root']
            ):
                part['data_root'] = str(options['data_root'])
    if 'image_size' in options:
        config.model.backbone.img_size = options['image_size']
        for part in parts:
            if part.get('type') in _SIZE_ARGUMENTS:
                part[_SIZE_ARGUMENTS[part['type']]] = options['image_size']


def load_config(path: str | Path, options: dict | None = None) -> Config:
    """Read a file, or a shipped config named as in `vlc_mm::vlc/vlc_base_pretrain.py`."""
    file = str(path)
    try:
        if '::' in file:
            file, _ = Config._get_cfg_path(file, '')
        config = Config.fromfile(file)
    except (OSError, SyntaxError, NameError, AssertionError) as error:
        raise InputError(f'The config {path} cannot be read ({error}). Check it.') from error
    options = options or {}
    _spread(config, options)
    try:
        config.merge_from_dict(options)
    except (TypeError, KeyError) as error:
        raise InputError(f'--cfg-options does not fit {path}: {error}') from error
    if config.get('work_dir') is None:
        config.work_dir = str(Path('work_dirs', Path(file).stem))
    return config
