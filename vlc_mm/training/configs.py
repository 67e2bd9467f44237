"""Loads a config and applies `--cfg-options`, with the shortcuts `data_root` and `image_size`."""

import inspect
import warnings
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

from vlc_mm.config_tree import nested_dicts
from vlc_mm.errors import InputError

DATALOADER_KEYS = ('train_dataloader', 'val_dataloader', 'test_dataloader')
_SIZE_ARGUMENTS = {
    'StretchImage': 'size',
    'RandomCrop': 'crop_size',
    'CenterCrop': 'crop_size',
    'RandomResizedCrop': 'scale',
}
# The top-level keys that MMEngine or this module reads.
_KEYS_IN_USE = {
    *inspect.signature(Runner.__init__).parameters,
    *('compile', 'model_wrapper_cfg', 'find_unused_parameters', 'sync_bn', 'runner_type'),
    *('activation_checkpointing', 'efficient_conv_bn_eval', 'data_root', 'image_size'),
    *('ann_file', 'val_ratio'),
}


def _list_loader_dicts(config: Config) -> list[dict]:
    return list(nested_dicts([config.get(name) for name in DATALOADER_KEYS]))


def _set_data_root(config: Config, root: str) -> None:
    """Move all data sets to `root`, and with them a tokenizer file that lies in the old root."""
    datasets = [part for part in _list_loader_dicts(config) if 'data_root' in part]
    roots = sorted({str(dataset['data_root']) for dataset in datasets})
    if len(roots) != 1:
        raise InputError(
            f'data_root= moves one root, and the data sets of {config.filename} have {roots}. '
            'Set train_dataloader.dataset.data_root and the like instead.'
        )
    for dataset in datasets:
        dataset['data_root'] = root
    if Path(tokenizer := config.model.get('tokenizer', '')).parent == Path(roots[0]):
        config.model.tokenizer = str(Path(root, Path(tokenizer).name))


def parse_image_size(size: Any) -> list[int]:
    """Return [height, width] in pixels, from such a pair or from the side of a square."""
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise InputError(f'image_size is {size!r}. Give a side in pixels, or [height,width].')
    return sides


def set_transform_size(transforms: list[dict], size: Any) -> None:
    """Set the output size in the configs of resizing and cropping transforms, in place."""
    sides = parse_image_size(size)
    for transform in transforms:
        if transform.get('type') == 'Resize':
            transform['scale'] = tuple(sides[::-1])
        elif transform.get('type') in ('ResizeEdge', 'QuickResizeEdge'):
            transform['scale'] = max(sides)
        elif transform.get('type') == 'LoadPhoto' and transform.get('min_side'):
            transform['min_side'] = max(sides)
        elif transform.get('type') == 'ResizeToPatches':
            transform['short_side'] = min(sides)
        elif transform.get('type') in _SIZE_ARGUMENTS:
            # MMCV's `CenterCrop` alone takes the width first.
            ordered = sides[::-1] if transform['type'] == 'CenterCrop' else sides
            transform[_SIZE_ARGUMENTS[transform['type']]] = tuple(ordered)


def _set_image_size(config: Config, size: Any) -> None:
    set_transform_size(_list_loader_dicts(config), size)
    for part in nested_dicts(config.model):
        if isinstance(part.get('backbone'), dict):
            part['backbone']['img_size'] = size


def _check_option_keys(config: Config, options: dict) -> None:
    """Refuse an option that nothing reads, and warn of one that is only a config's variable."""
    for key in {option.split('.')[0] for option in options} - _KEYS_IN_USE:
        if key in config:
            message = f'Overriding {key} does not reach the keys that were set from it.'
            warnings.warn(message, stacklevel=3)
            continue
        sections = [name for name in _KEYS_IN_USE if isinstance(config.get(name), dict)]
        nested = [f'{section}.{key}' for section in sections if key in config[section]]
        guesses = sorted(nested) or get_close_matches(key, _KEYS_IN_USE, 1)
        remedy = f'Did you mean {" or ".join(guesses)}?' if guesses else 'Give the full dotted key.'
        raise InputError(f'Nothing in {config.filename} reads {key!r}. {remedy}')


def load_config(path: str | Path, options: dict | None = None) -> Config:
    """Read a config and apply overrides to it.

    Args:
        path: A file, or a shipped config named as in `vlc_mm::vlc/vlc_base_pretrain.py`.
        options: Values by dotted key, as in `--cfg-options`. `data_root` and `image_size` are
            applied to every data set, transform and backbone that uses them.

    Returns:
        The config. Its `work_dir` defaults to `work_dirs/` and the file's name.

    Raises:
        InputError: If the config cannot be read, or an option does not fit it.
    """
    file = str(path)
    options = options or {}
    try:
        if '::' in file:
            file, _ = Config._get_cfg_path(file, '')
        config = Config.fromfile(file)
    except Exception as error:  # A config is a program, and can raise anything.
        reason = ' '.join(str(error).split())
        raise InputError(f'The config {path} cannot be read ({reason}). Check it.') from error
    if 'model' not in config:
        raise InputError(f'The config {path} has no model. Give a whole config, not a part of one.')
    _check_option_keys(config, options)
    if 'data_root' in options:
        _set_data_root(config, str(options['data_root']))
    if 'image_size' in options:
        _set_image_size(config, options['image_size'])
    try:
        config.merge_from_dict(options)
    except (TypeError, KeyError) as error:
        raise InputError(f'--cfg-options does not fit {path}: {error}') from error
    if config.get('work_dir') is None:
        config.work_dir = str(Path('work_dirs', Path(file).stem))
    return config
