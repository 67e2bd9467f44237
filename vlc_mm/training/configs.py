"""Loads a config, with `--cfg-options` and the shortcuts `data_root` and `image_size`."""

import inspect
import os
import re
import warnings
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

import vlc_mm.registry
from vlc_mm.config_tree import nested_dicts
from vlc_mm.engine.config_dump import is_training_dump
from vlc_mm.errors import InputError
from vlc_mm.integration.dispatch import uses_vlc_mm
from vlc_mm.training.inheritance import ConfigFile, list_inherited_names, read_config
from vlc_mm.training.splits import GROUNDING_SETTINGS, apply_split_settings

DATALOADER_KEYS = ('train_dataloader', 'val_dataloader', 'test_dataloader')
_SIZE_ARGUMENTS = {
    'StretchImage': 'size',
    'RandomCrop': 'crop_size',
    'CenterCrop': 'crop_size',
    'RandomResizedCrop': 'scale',
    'QuickRandomResizedCrop': 'scale',
}
_SHORTCUTS = ('data_root', 'image_size', 'ann_file', 'val_ratio')
# The top-level keys that MMEngine or this module reads.
_KEYS_IN_USE = {
    *inspect.signature(Runner.__init__).parameters,
    *('compile', 'model_wrapper_cfg', 'find_unused_parameters', 'sync_bn', 'runner_type'),
    *('activation_checkpointing', 'efficient_conv_bn_eval', *_SHORTCUTS, *GROUNDING_SETTINGS),
}
# These are read from the file, before any option is applied, or by other packages' tools.
_KEYS_OF_FILES = {'custom_imports', 'previous_stage', 'tta_model', 'tta_pipeline'}


def _list_loader_dicts(config: Config | dict) -> list[dict]:
    return list(nested_dicts([config.get(name) for name in DATALOADER_KEYS]))


def _list_data_roots(config: Config | dict) -> list[str]:
    parts = _list_loader_dicts(config)
    return sorted({str(part['data_root']) for part in parts if 'data_root' in part})


def _move_data_root(config: Config | dict, parts: list[dict], old: str, new: str) -> None:
    """Move the data sets among `parts`, and with them a tokenizer file that lies in `old`."""
    for part in parts:
        if str(part.get('data_root')) == old:
            part['data_root'] = new
    model = config.get('model') or {}
    if model.get('tokenizer') and (tokenizer := Path(model['tokenizer'])).parent == Path(old):
        model['tokenizer'] = str(Path(new, tokenizer.name))


def _set_data_root(config: Config, root: str) -> None:
    if len(roots := _list_data_roots(config)) != 1:
        raise InputError(
            f'data_root= moves one root, and the data sets of {config.filename} have '
            f'{roots or "none"}. Set train_dataloader.dataset.data_root and the like instead.'
        )
    _move_data_root(config, _list_loader_dicts(config), roots[0], root)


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


def _set_image_size(config: Config | dict, parts: list[dict], size: Any) -> None:
    """Resize the transforms among `parts`, and the model's backbones."""
    set_transform_size(parts, size)
    for part in nested_dicts(config.get('model')):
        if isinstance(part.get('backbone'), dict):
            part['backbone']['img_size'] = size


def _apply_shortcuts_to_bases(inherited: dict, settings: dict) -> bool:
    """Apply a file's `data_root` and `image_size` to its bases. Return whether it changes either.

    In other packages' configs the two stay plain variables.
    """
    root, size = settings.get('data_root'), settings.get('image_size')
    # A file that has moved every data set itself leaves the tokenizer where it is.
    is_new_root = root not in (None, inherited.get('data_root'))
    is_moved = is_new_root and _list_data_roots(settings) != [root]
    is_resized = size is not None and size != inherited.get('image_size')
    if not ((is_moved or is_resized) and uses_vlc_mm(inherited, 'mmpretrain')):
        return False
    # The bases' variables change too, since the file may build on `_base_.train_pipeline`.
    parts = list(nested_dicts([value for key, value in inherited.items() if key != 'model']))
    if is_moved:
        roots = _list_data_roots(inherited)
        old = roots[0] if len(roots) == 1 else inherited.get('data_root', '')
        _move_data_root(inherited, parts, str(old), os.fspath(root or ''))
    if is_resized:
        _set_image_size(inherited, parts, size)
    return True


def _uses_image_size(config: Config, size: Any) -> bool:
    """Return whether a transform gives images of `size`, or else none sets a size at all."""

    def is_changed_by(transform: dict, size: Any) -> bool:
        resized = deepcopy(transform)
        set_transform_size([resized], size)
        changed = (key for key in resized if resized[key] != transform.get(key))
        # One side stands for a square.
        return any(resized[key] != (transform.get(key),) * 2 for key in changed)

    sizing = [part for part in _list_loader_dicts(config) if is_changed_by(part, 1)]
    return not sizing or not all(is_changed_by(transform, size) for transform in sizing)


def _warn_of_unused_shortcuts(config: Config, files: list[ConfigFile], options: dict) -> None:
    """Warn of a shortcut that nothing follows, such as one that was edited in a run's dump."""
    root, size = config.get('data_root'), config.get('image_size')
    roots = _list_data_roots(config)
    unused = {
        'data_root': root and roots and not any(Path(path).is_relative_to(root) for path in roots),
        'image_size': size and not _uses_image_size(config, size),
    }
    for key in unused:
        is_own = unused[key] and any(file.may_set(key) for file in files if not file.is_shared)
        if is_own and key not in options:
            warnings.warn(
                f'{key} = {config[key]!r} in {config.filename} has no effect, because the data '
                f'sets state their own. To apply it, give it as --cfg-options {key}=VALUE.',
                stacklevel=3,
            )


def _suggest_keys(config: Config, name: str) -> list[str]:
    """Return the dotted keys in use that end in `name`, or else the closest top-level key."""

    def search(node: Any, path: str) -> list[str]:
        if not isinstance(node, dict):
            return []
        below = [key for child in node for key in search(node[child], f'{path}.{child}')]
        return [f'{path}.{name}'] * (name in node) + below

    found = [
        key for section in sorted(_KEYS_IN_USE) for key in search(config.get(section), section)
    ]
    if name == 'img_size':
        found = ['image_size']
    if stage := re.fullmatch('(train|val|test)_pipeline', name):
        found = [f'{stage[1]}_dataloader.dataset.pipeline']
    return found or get_close_matches(name, _KEYS_IN_USE, 1)


def _warn_of_unread_variables(config: Config, files: list[ConfigFile], is_ours: bool) -> None:
    """Warn of a variable that a file sets, and that neither a config nor the run reads."""
    read = _KEYS_IN_USE | _KEYS_OF_FILES | list_inherited_names(config)
    if not is_ours:
        read -= {'data_root', 'image_size'} - list_inherited_names(config)
    for file in files:
        if file.is_shared:  # It also defines variables for configs other than this one.
            continue
        for name in sorted(file.list_unread_variables() & set(config) - read):
            # A dump keeps all the variables that it was made from, so only a typo counts there.
            if file.has_bases or get_close_matches(name, _KEYS_IN_USE - {name}, 1, cutoff=0.85):
                guesses = ' or '.join(key for key in _suggest_keys(config, name) if key != name)
                remedy = f'Did you mean {guesses}?' if guesses else 'Set the nested key itself.'
                message = f'{file.path} sets {name}, which nothing reads. {remedy}'
                warnings.warn(message, stacklevel=3)


def _check_option_keys(config: Config, options: dict) -> None:
    """Refuse an option that nothing reads, and warn of one that is only a config's variable."""
    for key in {option.split('.')[0] for option in options} - _KEYS_IN_USE:
        if key in config:
            message = f'Overriding {key} does not reach the keys that were set from it.'
            warnings.warn(message, stacklevel=3)
            continue
        guesses = _suggest_keys(config, key)
        remedy = f'Did you mean {" or ".join(guesses)}?' if guesses else 'Give the full dotted key.'
        raise InputError(f'Nothing in {config.filename} reads {key!r}. {remedy}')


def _convert_paths_to_text(config: Config) -> None:
    """Replace `pathlib` paths, in place. MMEngine cannot dump them."""
    for part in [config, *nested_dicts(list(config.values()))]:
        for key, value in list(part.items()):
            if isinstance(value, os.PathLike):
                part[key] = os.fspath(value)


def read_user_shortcuts(path: str | Path) -> dict[str, Any]:
    """Return the shortcuts that a user's own files set on top of a shipped config."""
    if '::' in str(path):
        return {}
    config, files = read_config(str(path), lambda *_: False, set())
    shipped = (Path(vlc_mm.__file__).parent / '.mim/configs').resolve()
    own = [file for file in files if not file.path.resolve().is_relative_to(shipped)]
    names = {name for file in own if file.has_bases for name in file.list_unread_variables()}
    return {name: config[name] for name in _SHORTCUTS if name in names}


def load_config(path: str | Path, options: dict | None = None) -> Config:
    """Read a config and apply overrides to it.

    Two top-level keys are shortcuts that set several nested keys at once. `data_root` sets the root
    folder of every dataset. If the tokenizer file was in the previous root folder, its path is
    updated too. `image_size` is a side length or [height, width], and applies to the backbone and
    to every transform that resizes or crops.

    You can set the shortcuts in `options`, or in a config file that inherits from a base config. In
    such a file they change only the inherited settings, so a nested key that the file sets itself
    takes precedence. The config file that a training run saves has no base config, so use `options`
    to change its `data_root` or `image_size`. Overriding any other variable of a base config, such
    as `train_pipeline`, does not update the nested keys that use that variable.

    Args:
        path: A config file, or the name of an included config, such as
            `vlc_mm::vlc/vlc_base_pretrain.py`.
        options: A dict that maps dotted keys to new values, as in `--cfg-options`.

    Returns:
        The config. Its `work_dir` defaults to `work_dirs/NAME` for a file `NAME.py`.

    Raises:
        InputError: If the config cannot be read, or an option is not valid for it.
    """
    file = str(path)
    options = options or {}
    try:
        if '::' in file:
            file, _ = Config._get_cfg_path(file, '')
        config, files = read_config(file, _apply_shortcuts_to_bases, _KEYS_IN_USE)
    except Exception as error:  # A config is a program, and can raise anything.
        reason = ' '.join(str(error).split())
        raise InputError(f'The config {path} cannot be read ({reason}). Check it.') from error
    if 'model' not in config:
        raise InputError(f'The config {path} has no model. Give a whole config, not a part of one.')
    _convert_paths_to_text(config)
    _check_option_keys(config, options)
    is_ours = uses_vlc_mm(dict(config), 'mmpretrain')
    _warn_of_unread_variables(config, files, is_ours)
    if is_ours:
        _warn_of_unused_shortcuts(config, files, options)
    if 'data_root' in options:
        _set_data_root(config, str(options['data_root']))
    if 'image_size' in options:
        _set_image_size(config, _list_loader_dicts(config), options['image_size'])
    try:
        config.merge_from_dict(options)
    except (TypeError, KeyError) as error:
        raise InputError(f'--cfg-options does not fit {path}: {error}') from error
    apply_split_settings(config, options)
    if 'work_dir' not in options and is_training_dump(Path(file)):
        config.work_dir = str(Path(file).parent)  # The folder may have been copied or moved.
    if config.get('work_dir') is None:
        config.work_dir = str(Path('work_dirs', Path(file).stem))
    return config
