"""Gives our runs and models vlc_mm's loader, atomic saving and launcher under a stock `Runner`.

A run is ours if any of the runner's arguments is or names one of our components. Outside a runner,
`load_checkpoint` and `init_cfg` use our loader for a model that contains one of our modules.
"""

import sys
from functools import wraps
from pkgutil import resolve_name
from typing import Any

from mmengine.config import config
from mmengine.device import get_device
from mmengine.dist import is_distributed
from mmengine.model import PretrainedInit
from mmengine.registry import OPTIM_WRAPPERS
from mmengine.runner import CheckpointLoader, Runner, checkpoint, runner
from yapf.yapflib.yapf_api import FormatCode

from vlc_mm.compat.checkpoint_loading import torch_proxy
from vlc_mm.compat.forking import delay_forks
from vlc_mm.integration.dispatch import (
    enter_our_run_if,
    in_our_run,
    replace_in_our_runs,
    uses_vlc_mm,
)

_last_formatted: dict[str, Any] = {}


def format_config_text(text: str, **options: Any) -> Any:
    """Call yapf and remember its last result. MMEngine formats the config again for every save."""
    key = f'{options}{text}'
    if key not in _last_formatted:
        _last_formatted.clear()
        _last_formatted[key] = FormatCode(text, **options)
    return _last_formatted[key]


def _build_amp_wrapper(dtype: Any = None, loss_scale: Any = 'dynamic', **options: Any) -> Any:
    return resolve_name('vlc_mm.engine:MixedPrecisionOptimWrapper')(dtype, loss_scale, **options)


def _mark_runner(self: Runner, *args: Any, **kwargs: Any) -> bool:
    """Record on a new runner whether its run is ours. The launcher runs before any model exists."""
    self._is_vlc_mm_run = in_our_run.get() or uses_vlc_mm(
        [args, kwargs], kwargs.get('default_scope')
    )
    if self._is_vlc_mm_run:
        resolve_name('vlc_mm.engine.gpu_checks:require_allotted_gpus')()
        if is_distributed():  # The caller has launched the ranks itself.
            delay_forks()
    return self._is_vlc_mm_run


def _is_our_runner(self: Runner, *args: Any, **kwargs: Any) -> bool:
    return getattr(self, '_is_vlc_mm_run', False) or uses_vlc_mm(self.model)


def _wrap_entry_points() -> None:
    """Enter `our_run()` wherever MMEngine starts to launch, load or save something of ours."""
    Runner.__init__ = enter_our_run_if(_mark_runner, Runner.__init__)
    for name in ('train', 'val', 'test', 'load_checkpoint', 'save_checkpoint'):
        setattr(Runner, name, enter_our_run_if(_is_our_runner, getattr(Runner, name)))
    PretrainedInit.__call__ = enter_our_run_if(
        lambda self, module: uses_vlc_mm(module), PretrainedInit.__call__
    )
    stock_load = checkpoint.load_checkpoint
    load = enter_our_run_if(lambda model, *args, **kwargs: uses_vlc_mm(model), stock_load)
    # `custom_imports` imports us late, when scripts and packages already hold this function.
    for module in list(sys.modules.values()):
        if getattr(module, '__dict__', {}).get('load_checkpoint') is stock_load:
            vars(module)['load_checkpoint'] = load


def _wrap_loader_choice() -> None:
    """Read files, folders, names and URLs with our loader. Schemes such as s3:// keep their own."""
    stock_get_loader = CheckpointLoader._get_checkpoint_loader.__func__

    @wraps(stock_get_loader)
    def get_loader(cls: type, path: str) -> Any:
        if in_our_run.get():
            from vlc_mm.checkpoints import io

            if io.can_read_checkpoint(path):
                return io.load_from_vlc_mm
        return stock_get_loader(cls, path)

    CheckpointLoader._get_checkpoint_loader = classmethod(get_loader)


def apply() -> bool:
    """Wrap MMEngine's runner and its checkpoint functions."""
    _wrap_entry_points()
    _wrap_loader_choice()
    # The loaders of MMEngine's other schemes end in these two calls, which could run a file's code.
    replace_in_our_runs(torch_proxy, 'load', 'vlc_mm.compat.checkpoint_loading:load_safely')
    replace_in_our_runs(checkpoint, 'load_url', 'vlc_mm.checkpoints.io:load_url')
    replace_in_our_runs(runner, 'save_checkpoint', 'vlc_mm.checkpoints.io:save_checkpoint')
    replace_in_our_runs(Runner, 'dump_config', 'vlc_mm.engine.config_dump:dump_config_if_absent')
    replace_in_our_runs(runner, 'init_dist', 'vlc_mm.engine.launcher:init_dist')
    replace_in_our_runs(config, 'FormatCode', f'{__name__}:format_config_text')
    if get_device() == 'cpu':  # MMEngine's own wrapper refuses a CPU, whoever's run it is.
        OPTIM_WRAPPERS.register_module('AmpOptimWrapper', True, _build_amp_wrapper)
    return True
