"""Rejects settings that would have no effect, before a model is built or downloaded.

Each dict of a config is compared with the arguments of the class or function that will receive it.
A setting that is certainly wrong raises an error, and one that is probably wrong gets a warning.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from mmengine import dist, registry
from mmengine.config import Config
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.runner import Runner
from mmengine.utils.dl_utils import set_multi_processing
from mmpretrain.engine import LearningRateDecayOptimWrapperConstructor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.data import DataLoader

from vlc_mm.engine import launcher
from vlc_mm.errors import InputError
from vlc_mm.training.setting_checks import (
    REGISTRIES,
    Place,
    Problem,
    accept_keys,
    check_argument,
    check_call,
    check_component,
    check_keys,
    is_ours,
    is_typo,
    report_unregistered,
    suggest,
)
from vlc_mm.training.signatures import Arguments, inspect_arguments, list_keys_read

STOCK_HOOKS = ('runtime_info', 'timer', 'sampler_seed', 'logger', 'param_scheduler', 'checkpoint')


def _check_model(config: Place) -> Iterator[Problem]:
    model, preprocessor = config['model'], config['data_preprocessor']
    yield from check_component(model, registry.MODELS)
    yield from check_component(
        config['model_wrapper_cfg'], registry.MODEL_WRAPPERS, 'MMDistributedDataParallel'
    )
    owner = model.look_up(model['type'].value, registry.MODELS)
    if preprocessor.is_dict and model.is_dict and 'data_preprocessor' not in model.value:
        yield from check_argument(preprocessor, 'data_preprocessor', owner, registry.MODELS)
    elif is_ours(owner) and preprocessor.value not in (None, model['data_preprocessor'].value):
        yield preprocessor.report('has no effect beside model.data_preprocessor.', False)
    flag, wrapper = config['find_unused_parameters'], config['model_wrapper_cfg']
    if flag.value and wrapper.is_dict and not wrapper[flag.key].value:
        yield flag.report(f'has no effect here. Set model_wrapper_cfg.{flag.key}.', False)
    yield from check_call(config['compile'], torch.compile, also=['target'])


def _check_stage(config: Place, stage: str) -> Iterator[Problem]:
    """Check the data loader, the loop and the evaluator of 'train', 'val' or 'test'."""
    loader, loop = config[f'{stage}_dataloader'], config[f'{stage}_cfg']
    taken = list_keys_read(Runner.build_dataloader, 'dataloader_cfg')
    yield from check_call(loader, DataLoader, also=taken)
    if 'shuffle' in loader.names:
        yield loader['shuffle'].report(f'has no effect. Set {loader.key}.sampler.shuffle.', False)
    for name in filter(REGISTRIES.__contains__, loader.names):
        yield from check_component(loader[name], REGISTRIES[name])
    default = f'{stage.title()}Loop'
    if stage == 'train' and loop.is_dict and 'type' not in loop.value:
        by_epoch = loop.value.get('by_epoch', 'max_epochs' in loop.value)
        default = 'EpochBasedTrainLoop' if by_epoch else 'IterBasedTrainLoop'
        if 'by_epoch' not in loop.value:
            yield loop.report('has neither a type nor by_epoch. Add one.')
        loop = replace(loop, value={k: v for k, v in loop.value.items() if k != 'by_epoch'})
    yield from check_component(loop, registry.LOOPS, default)
    evaluator = config[f'{stage}_evaluator']
    if stage != 'train' and 'metrics' in evaluator.names:
        yield from check_component(evaluator, registry.EVALUATOR, 'Evaluator')
    elif stage != 'train':
        yield from check_component(evaluator, registry.METRICS)


def _check_paramwise(paramwise: Place, constructor: Any, optimizer: Any) -> Iterator[Problem]:
    names = list_keys_read(constructor.add_params, 'paramwise_cfg')
    yield from check_keys(paramwise, accept_keys(names), constructor.__name__)
    options = inspect_arguments(optimizer).parameters if optimizer else ()
    for pattern in paramwise['custom_keys'].names:
        group = paramwise['custom_keys'][pattern]
        if not group.is_dict:
            yield group.report('is not a dict. Write custom_keys={NAME: dict(lr_mult=0.1)}.')
        # Other optimizers and hooks read keys of their own, such as `lars_exclude`.
        keys = Arguments(others='ignored' if is_ours(optimizer) else 'unknown')
        yield from check_keys(group, keys.including(['lr_mult', 'decay_mult', *options]))
        if constructor is LearningRateDecayOptimWrapperConstructor:
            remedy = 'Set optim_wrapper.constructor=DefaultOptimWrapperConstructor.'
            for key in {'lr_mult', 'lr'}.intersection(group.names):
                yield group[key].report(f'has no effect under layer decay. {remedy}', False)


def _check_optimization(config: Place) -> Iterator[Problem]:
    wrapper, root = config['optim_wrapper'], registry.OPTIM_WRAPPER_CONSTRUCTORS
    name = wrapper['constructor'].value or DefaultOptimWrapperConstructor
    if (constructor := wrapper.look_up(name, root)) is None:
        yield report_unregistered(wrapper['constructor'], root)
    optimizer = wrapper['optimizer']
    if constructor in (DefaultOptimWrapperConstructor, LearningRateDecayOptimWrapperConstructor):
        optimizer_class = optimizer.look_up(optimizer['type'].value, registry.OPTIMIZERS)
        yield from _check_paramwise(wrapper['paramwise_cfg'], constructor, optimizer_class)
    elif not optimizer.is_dict:
        return  # Such a constructor makes an optimizer for each part of the model, in its own way.
    yield from check_component(wrapper, registry.OPTIM_WRAPPERS, 'OptimWrapper')
    yield from check_component(optimizer, registry.OPTIMIZERS)
    yield from check_component(config['param_scheduler'], registry.PARAM_SCHEDULERS)
    by_value = wrapper['clip_grad']['type'].value == 'value'
    yield from check_call(wrapper['clip_grad'], clip_grad_value_ if by_value else clip_grad_norm_)
    yield from check_call(wrapper['loss_scale'], torch.cuda.amp.GradScaler)
    scaling = accept_keys(list_keys_read(Runner.scale_lr, 'auto_scale_lr'))
    yield from check_keys(config['auto_scale_lr'], scaling)


def _check_hooks(config: Place) -> Iterator[Problem]:
    hooks = config['default_hooks']
    for name in hooks.names:
        hook = hooks[name]
        others = {*STOCK_HOOKS, *hooks.names} - {name}
        has_type = hook['type'].value is not None or not isinstance(hook.value, dict | None)
        if name not in STOCK_HOOKS and is_typo(name, STOCK_HOOKS if has_type else others):
            # With a type it is a hook, but it runs beside the one that it was meant to replace.
            yield hook.report(f'names no default hook. {suggest(name, others)}', not has_type)
        elif isinstance(hook.value, bool | str | int):
            yield hook.report(f'is {hook.value!r}. Give a dict, or None to turn the hook off.')
        else:
            yield from check_component(hook, registry.HOOKS)
    yield from check_component(config['custom_hooks'], registry.HOOKS)


def _check_runtime(config: Place) -> Iterator[Problem]:
    environment = config['env_cfg']
    yield from check_keys(environment, accept_keys(list_keys_read(Runner.setup_env, 'env_cfg')))
    yield from check_call(environment['mp_cfg'], set_multi_processing)
    launchers = (torch.distributed.init_process_group, dist.init_dist, launcher.init_dist)
    # MMEngine takes `timeout` in seconds, and `backend` as a text.
    names = {name for function in launchers for name in inspect_arguments(function).parameters}
    yield from check_keys(environment['dist_cfg'], Arguments().including(names))
    yield from check_call(config['randomness'], Runner.set_randomness)
    yield from check_component(config['log_processor'], registry.LOG_PROCESSORS, 'LogProcessor')
    yield from check_component(config['visualizer'], registry.VISUALIZERS)
    flags = (
        config['resume'],
        config['find_unused_parameters'],
        config['compile'],
        config['auto_scale_lr']['enable'],
        environment['cudnn_benchmark'],
    )
    for flag in flags:
        if isinstance(flag.value, str):
            yield flag.report(f'is {flag.value!r}. Give True or False.')


def find_problems(config: Config | dict) -> list[Problem]:
    """List the settings of `config` that are wrong, or probably so. Nothing is built."""
    root = Place(dict(config), '', config.get('default_scope') or 'mmengine')
    return [
        *_check_model(root),
        *(problem for stage in ('train', 'val', 'test') for problem in _check_stage(root, stage)),
        *_check_optimization(root),
        *_check_hooks(root),
        *_check_runtime(root),
    ]


def check_settings(config: Config, unused: tuple[str, ...] = ()) -> None:
    """Refuse a setting that nothing would read, and warn of one that is only suspect.

    Args:
        config: The run's config.
        unused: How the keys start that this run does not build. Their mistakes are only warned of.

    Raises:
        InputError: It names every wrong key, and the nearest right one.
    """
    refused = []
    for problem in find_problems(config):
        if problem.is_certain and not problem.key.startswith(unused):
            refused.append(problem.message)
        else:
            warnings.warn(problem.message, stacklevel=1)
    if refused:
        source = f'{config.filename or "the config"} or its --cfg-options'
        raise InputError(f'In {source}: {" ".join(refused)}')
