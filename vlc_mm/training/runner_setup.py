"""Builds the MMEngine `Runner` of a training run or a test from its config."""

import time
from itertools import count
from pathlib import Path

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from vlc_mm.checkpoints.io import locate_checkpoint
from vlc_mm.config_tree import nested_dicts
from vlc_mm.engine.compiling import compile_blocks
from vlc_mm.engine.evaluation_precision import EvaluationPrecisionHook
from vlc_mm.engine.min_score_hook import MinScoreHook
from vlc_mm.engine.pacing_hook import TestPacingHook
from vlc_mm.engine.stem_memory_hook import StemMemoryHook
from vlc_mm.training.config_defaults import apply_checkpoint_defaults
from vlc_mm.training.configs import DATALOADER_KEYS
from vlc_mm.training.console import log_stray_messages, short_console
from vlc_mm.training.out_of_memory import explain_out_of_memory
from vlc_mm.training.parameter_keys import ParameterKeysHook
from vlc_mm.training.settings import STOCK_HOOKS
from vlc_mm.training.splits import SharedPhotosHook, apply_split_settings
from vlc_mm.training.start_checks import StartChecksHook
from vlc_mm.training.summary_hook import SummaryHook
from vlc_mm.training.unknown_texts import UnknownTextsHook
from vlc_mm.visualization.curves_hook import CurvesHook

_RUN_COUNTER = count()


def _complete_config(config: Config) -> None:
    """Fill in defaults, in place, and drop settings that MMEngine would refuse."""
    if (source := config.get('load_from')) and Path(source).expanduser().is_dir():
        config.load_from = str(locate_checkpoint(str(source)))  # Chosen once for the whole run.
    apply_checkpoint_defaults(config)
    apply_split_settings(config)
    for metric in nested_dicts([config.get('val_evaluator'), config.get('test_evaluator')]):
        if metric.get('submission'):
            file = Path(config.work_dir, Path(metric['submission']).expanduser())
            metric['submission'] = str(file.absolute())
    for name in DATALOADER_KEYS:
        if (loader := config.get(name)) is not None:
            loader.setdefault('collate_fn', dict(type='default_collate'))
            loader.setdefault('pin_memory', True)
            loader.setdefault('persistent_workers', True)
            loader.pin_memory &= get_device() != 'cpu'
            loader.persistent_workers &= loader.get('num_workers', 0) > 0
    # None turns a hook off, but MMEngine accepts that only for the hooks that it adds itself.
    for name, hook in list((config.get('default_hooks') or {}).items()):
        if hook is None and name not in STOCK_HOOKS:
            del config.default_hooks[name]
    if run_index := next(_RUN_COUNTER):
        # MMEngine would give two runs that start in one second the same logger and message hub.
        name = config.get('experiment_name') or Path(config.filename or 'run').stem
        config.experiment_name = f'{name}_{run_index}'


def _add_reporting(runner: Runner) -> None:
    """Give a run its summary and its curves, log Python's warnings, and explain a full GPU."""
    runner.register_hook(SummaryHook())
    runner.register_hook(curves := CurvesHook())
    # Used as a decorator, a context manager is entered for each call.
    train = curves.draw_on_exit(runner)(runner.train)
    logged = log_stray_messages(runner.logger)
    explained = explain_out_of_memory(runner)
    vars(runner).update(train=logged(explained(train)), test=logged(explained(runner.test)))


def build_runner(config: Config, checks: StartChecksHook) -> Runner:
    """Complete `config` in place, and build its runner with our hooks. Call it within `our_run`."""
    with short_console():
        _complete_config(config)
        while Path(config.work_dir, time.strftime('%Y%m%d_%H%M%S')).exists():
            time.sleep(0.1)  # Two runs that start in one second would share a log folder.
        runner = RUNNERS.build(config) if 'runner_type' in config else Runner.from_cfg(config)
    _add_reporting(runner)
    runner.register_hook(checks)
    runner.register_hook(StemMemoryHook())
    runner.register_hook(EvaluationPrecisionHook())
    runner.register_hook(TestPacingHook())
    runner.register_hook(SharedPhotosHook())
    runner.register_hook(UnknownTextsHook())
    runner.register_hook(ParameterKeysHook())
    MinScoreHook.add_to(runner)  # For MMEngine's own loops too.
    options = runner.cfg.get('compile')
    options = {} if options is True else options
    if isinstance(options, dict) and compile_blocks(runner.model, **options):
        vars(runner)['_maybe_compile'] = lambda target: None  # Do not compile the whole step too.
    return runner
