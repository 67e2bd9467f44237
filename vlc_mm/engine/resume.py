"""Applies the settings that have changed since a checkpoint was saved, or warns of them.

MMEngine restores the optimizer's and the schedulers' settings along with their state, so that a new
value in the config would appear in the log and have no effect.
"""

import json
import os
from copy import deepcopy
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from vlc_mm.checkpoints.saved_config import read_sections
from vlc_mm.config_tree import compare_configs
from vlc_mm.engine.digests import compute_digest
from vlc_mm.engine.schedule import WarmupLinearLR
from vlc_mm.errors import InputError

_SECTIONS = ('optim_wrapper', 'param_scheduler', 'auto_scale_lr')
_GROUP_SETTINGS = ('optim_wrapper.optimizer.', 'optim_wrapper.paramwise_cfg', 'auto_scale_lr.')
_DATA_DIGEST_KEY = 'vlc_mm_data_digest'
_MAX_FULLY_HASHED, _NUM_SAMPLED = 50_000, 2000
_INSTEAD = 'Undo the change, or start a new run from these weights with --cfg-options load_from=.'


def _to_list_or_none(value: Any) -> list | None:
    """Keep an array's values. Another object's `repr` may differ from run to run."""
    return value.tolist() if hasattr(value, 'tolist') else None


def _describe_record(record: dict) -> str:
    """Return a sample's annotations as text, without the folders, which change when data moves."""
    fields = {key: value for key, value in record.items() if key not in ('img_stored', 'where')}
    for key in [key for key in fields if key.endswith('_path') and fields[key]]:
        paths = fields[key] if isinstance(fields[key], list | tuple) else [fields[key]]
        fields[key] = [os.path.basename(str(path)) for path in paths]
    return json.dumps(fields, skipkeys=True, default=_to_list_or_none)


@master_only
def check_data_digest(runner: Runner, dataset: Any, same_size: bool) -> None:
    """Store a hash of the training annotations, and warn if a resumed run's was different.

    Args:
        runner: The run, whose checkpoints will hold the hash.
        dataset: The training set. Of a large one, only evenly spaced samples are hashed.
        same_size: Whether it has as many samples as before. If not, the loop warns of that.
    """
    if not hasattr(dataset, 'get_data_info'):
        return
    stride = 1 if len(dataset) <= _MAX_FULLY_HASHED else len(dataset) // _NUM_SAMPLED
    records = map(dataset.get_data_info, range(0, len(dataset), stride))
    digest = compute_digest(*map(_describe_record, records))
    if same_size and runner.message_hub.get_info(_DATA_DIGEST_KEY, digest) != digest:
        runner.logger.warning(
            'The training annotations are not those that this run has used so far, though there '
            'are as many. It continues on the new ones, and will differ from an uninterrupted run.'
        )
    runner.message_hub.update_info(_DATA_DIGEST_KEY, digest)


def _list_saved_parameters(runner: Runner, saved_wrapper: dict) -> list[Any]:
    """Return the model's parameters in the order of the saved optimizer's state.

    Groups with equal settings are merged, so other settings can give another order. Only numbers
    are taken from the saved config, because a `type` in a checkpoint could name any code.
    """
    config = deepcopy(runner.cfg.optim_wrapper)
    config.optimizer = {**saved_wrapper['optimizer'], 'type': config.optimizer.type}
    config.paramwise_cfg = saved_wrapper.get('paramwise_cfg')
    groups = runner.build_optim_wrapper(config).optimizer.param_groups
    return [parameter for group in groups for parameter in group['params']]


def _apply_group_settings(runner: Runner, saved: dict, saved_wrapper: dict) -> None:
    """Rewrite a saved optimizer state, in place, to have the config's groups and settings."""
    wrapper, schedulers = runner.optim_wrapper, runner.param_schedulers or ()
    configured = {'lr', *saved_wrapper['optimizer'], *runner.cfg.optim_wrapper.optimizer}
    # Most schedulers compute each value from the one before, which must therefore be restored.
    scheduled = {s.param_name for s in schedulers if not isinstance(s, WarmupLinearLR)}
    groups = wrapper.optimizer.param_groups
    if scheduled and len(groups) != len(saved['param_groups']):
        raise InputError(
            f'The new optimizer settings form {len(groups)} parameter group(s), and the saved '
            f'schedule has {len(saved["param_groups"])}. {_INSTEAD}'
        )

    def merge(old: dict, new: dict) -> dict:
        changed = {*configured, 'weight_decay', 'initial_lr'} - scheduled
        return {**old, **{key: value for key, value in new.items() if key in changed}}

    old_index = {p: index for index, p in enumerate(_list_saved_parameters(runner, saved_wrapper))}
    old_group = {index: group for group in saved['param_groups'] for index in group['params']}
    if len(old_index) != len(old_group):
        raise InputError(f'The config trains other parameters than the checkpoint did. {_INSTEAD}')
    order: list[int] = []
    saved['param_groups'] = []
    for group in groups:
        indices = [old_index[parameter] for parameter in group['params']]
        positions = list(range(len(order), len(order) + len(indices)))
        saved['param_groups'].append({**merge(old_group[indices[0]], group), 'params': positions})
        order += indices
    state = saved['state']
    saved['state'] = {new: state[old] for new, old in enumerate(order) if old in state}
    # With several groups, MMEngine keeps one more, whose learning rate it logs.
    old_base = saved.pop('base_param_settings', None)
    if old_base and wrapper.base_param_settings:
        saved['base_param_settings'] = merge(old_base, wrapper.base_param_settings)


def _require_same_kind(changes: dict[str, str], saved_wrapper: dict, runner: Runner) -> None:
    """Refuse another optimizer, whose state would mean something else. AdamWs are all alike."""
    types = (saved_wrapper['optimizer'].get('type'), runner.cfg.optim_wrapper.optimizer.type)
    keys = ['optim_wrapper.constructor']
    if not all(str(name).endswith('AdamW') for name in types):
        keys.append('optim_wrapper.optimizer.type')
    for key in keys:
        if key in changes:
            raise InputError(f'A resumed run cannot change {changes[key]}. {_INSTEAD}')


class ResumeSettingsHook(Hook):
    """Gives a resumed run the optimizer settings of its config, and warns of those it cannot."""

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """Compare the checkpoint's config with the run's, before the optimizer's state is set."""
        if not runner.cfg.get('resume') or isinstance(runner.optim_wrapper, OptimWrapperDict):
            return
        saved = read_sections(checkpoint.get('meta', {}).get('cfg') or '', *_SECTIONS)
        if 'optimizer' not in checkpoint or 'optimizer' not in (saved.get('optim_wrapper') or {}):
            return
        changes = compare_configs(saved, read_sections(runner.cfg.pretty_text, *_SECTIONS))
        _require_same_kind(changes, saved['optim_wrapper'], runner)
        if any(key.startswith(_GROUP_SETTINGS) for key in changes):
            _apply_group_settings(runner, checkpoint['optimizer'], saved['optim_wrapper'])
        if not all(isinstance(s, WarmupLinearLR) for s in runner.param_schedulers or ()):
            words = ('param_scheduler', 'lr', 'layer_decay_rate')
            ignored = [text for key, text in changes.items() if any(word in key for word in words)]
            if ignored:
                runner.logger.warning(
                    'This scheduler resumes with its saved settings and learning rate, so these '
                    f'changes have no effect: {", ".join(ignored)}. WarmupLinearLR and '
                    'WarmupCosineLR follow the config.'
                )
