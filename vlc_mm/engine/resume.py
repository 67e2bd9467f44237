"""Applies the settings that have changed since a checkpoint was saved, or warns of them.

MMEngine restores the optimizer's and the schedulers' settings along with their state, so that a new
value in the config would appear in the log and have no effect.
"""

import re
from copy import deepcopy
from typing import Any

from mmengine.hooks import Hook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from vlc_mm.checkpoints.saved_config import read_sections
from vlc_mm.config_tree import compare_configs, nested_dicts
from vlc_mm.engine.config_changes import compare_training
from vlc_mm.engine.schedule import WarmupLinearLR
from vlc_mm.errors import InputError

_SECTIONS = ('optim_wrapper', 'param_scheduler', 'auto_scale_lr')
_GROUP_SETTINGS = ('optim_wrapper.optimizer.', 'optim_wrapper.paramwise_cfg', 'auto_scale_lr.')
_INSTEAD = 'Undo the change, or start a new run from these weights with --cfg-options load_from=.'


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


def _require_same_adapters(old: str, new: str) -> None:
    """Refuse to resume with LoRA added or left out, which trains other parameters."""
    models = (read_sections(text, 'model').get('model') for text in (old, new))
    had, has = (any(part.get('lora') is not None for part in nested_dicts(m)) for m in models)
    if had != has and old:
        raise InputError(
            f'The run was trained {"with" if had else "without"} model.backbone.lora, and must be '
            f'resumed so. {_INSTEAD}'
        )


class ResumeSettingsHook(Hook):
    """Gives a resumed run the optimizer settings of its config, and warns of those it cannot."""

    _saved_config = ''

    def before_train(self, runner: Runner) -> None:
        """Warn of changed settings if no update is left for them to act on."""
        if not self._saved_config or runner.iter < runner.max_iters:
            return
        changes = compare_training(self._saved_config, runner.cfg.pretty_text)
        # Resuming itself replaces the starting weights, and spells out the model's settings.
        pattern = r'load_from|model\.init_cfg|model\S* \(was None'
        if idle := [text for text in changes.values() if not re.match(pattern, text)]:
            runner.logger.warning(
                f'The run has finished, so these changes train nothing: {", ".join(idle)}. '
                'Make it longer, or train it afresh.'
            )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """Compare the checkpoint's config with the run's, before the optimizer's state is set."""
        if not runner.cfg.get('resume') or isinstance(runner.optim_wrapper, OptimWrapperDict):
            return
        self._saved_config = checkpoint.get('meta', {}).get('cfg') or ''
        _require_same_adapters(self._saved_config, runner.cfg.pretty_text)
        saved = read_sections(self._saved_config, *_SECTIONS)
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
