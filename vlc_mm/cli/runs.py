"""What `vlc-mm train` and `vlc-mm test` share. Their flags follow MMPretrain's tools."""

import argparse
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from vlc_mm.cli.options import CONFIG_HELP, add_cfg_options, add_custom_imports, parse_cfg_options
from vlc_mm.errors import REQUEUE_STATUS, InputError, SavedInterrupt

if TYPE_CHECKING:
    from mmengine.config import Config


def add_run_arguments(parser: argparse.ArgumentParser, config_help: str = CONFIG_HELP) -> None:
    """Add the config, and the flags that apply to both training and testing."""
    parser.add_argument('config', help=config_help)
    parser.add_argument(
        '--work-dir',
        metavar='FOLDER',
        help='the work directory, for logs and checkpoints (default: `work_dir` in the config, or '
        'else work_dirs/CONFIG_NAME)',
    )
    parser.add_argument(
        '--amp',
        action='store_true',
        help='use automatic mixed precision, even on a device where the config would choose '
        'float32',
    )
    add_cfg_options(parser)
    add_custom_imports(parser)
    parser.add_argument(
        '--no-pin-memory', action='store_true', help='turn off pinned memory in the data loaders'
    )
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        default='none',
        help='the launcher that started a distributed job. Use pytorch with torchrun, and slurm '
        'with srun (default: %(default)s)',
    )
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help=argparse.SUPPRESS)


def _check_options_apply(args: argparse.Namespace, options: dict) -> None:
    """Refuse an option that a flag replaces, and warn of one that a test does not read."""
    if options.get('launcher', args.launcher) != args.launcher:
        raise InputError(f'Give the launcher as --launcher {options["launcher"]}.')
    if getattr(args, 'command', None) != 'test':
        return
    if 'load_from' in options:
        warnings.warn(f'A test does not read load_from. It scores {args.checkpoint}.', stacklevel=1)
    for key in options:
        twin = key.replace('val_', 'test_', 1)
        if key.startswith(('val_dataloader.dataset', 'val_evaluator')) and twin not in options:
            warnings.warn(f'A test does not read {key}. Did you mean {twin}?', stacklevel=1)


def load_run_config(args: argparse.Namespace, file: str, **defaults: object) -> 'Config':
    """Load a config file, and apply `--cfg-options` and the launcher, folder and loader flags.

    `defaults` are further options, which `--cfg-options` override.
    """
    from vlc_mm.apis import load_config
    from vlc_mm.training.configs import DATALOADER_KEYS

    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    options = parse_cfg_options(args)
    _check_options_apply(args, options)
    config = load_config(file, {**defaults, **options})
    config.launcher = args.launcher
    if args.work_dir is not None:
        config.work_dir = args.work_dir
    for loader in filter(None, map(config.get, DATALOADER_KEYS)):
        if args.no_pin_memory:
            loader['pin_memory'] = False
        if getattr(args, 'no_persistent_workers', False):  # Only `train` has this flag.
            loader['persistent_workers'] = False
    return config


def _close_process_group() -> None:
    from torch import distributed

    if distributed.is_available() and distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()


@contextmanager
def closing_process_group() -> Iterator[None]:
    """Wait for all ranks and destroy the process group, when a run ends or is preempted.

    A rank that exits with its group still open can abort, and so fail a job that has succeeded.
    After preemption, the first rank to exit would make the launcher kill those still at work.
    """
    try:
        yield
    except (SystemExit, SavedInterrupt) as stop:
        if isinstance(stop, SavedInterrupt) or stop.code == REQUEUE_STATUS:
            with suppress(RuntimeError):  # All is saved, so a lost peer must not stop a requeue.
                _close_process_group()
        raise
    _close_process_group()
