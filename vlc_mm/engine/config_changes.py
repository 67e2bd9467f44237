"""Finds the changes to a config that would give other weights, for a chain and a finished run."""

from typing import Any

from vlc_mm.checkpoints.saved_config import read_sections
from vlc_mm.config_tree import compare_configs, nested_dicts

_TRAINING_SECTIONS = (
    *('model', 'data_preprocessor', 'load_from', 'train_dataloader', 'train_cfg', 'randomness'),
    *('optim_wrapper', 'param_scheduler', 'auto_scale_lr'),
)
# These change the speed or the memory use, and may well differ from one job to the next.
_HARMLESS_SETTINGS = (
    *('.num_workers', '.persistent_workers', '.pin_memory', '.prefetch_factor', '.batch_size'),
    *('.with_cp', '.val_interval', '.max_skipped_images', '.max_skipped_updates'),
    *('.quick', '.min_side'),
)


def _read_training_settings(text: str) -> dict[str, Any]:
    hooks = read_sections(text, 'custom_hooks').get('custom_hooks') or ()
    averaging = [hook for hook in hooks if 'EMA' in str(hook.get('type'))]
    settings = read_sections(text, *_TRAINING_SECTIONS)
    for part in nested_dicts(settings.get('train_dataloader')):
        if isinstance(part.get('type'), str):  # A quick transform augments as its parent does.
            part['type'] = part['type'].removeprefix('Quick')
    return {**settings, 'custom_hooks': averaging or None}


def compare_training(old: str, new: str) -> dict[str, str]:
    """Describe by dotted key how two flattened configs differ, where that changes the weights."""
    changes = compare_configs(_read_training_settings(old), _read_training_settings(new))
    return {key: text for key, text in changes.items() if not key.endswith(_HARMLESS_SETTINGS)}
