"""Train a model."""

import argparse
from typing import TYPE_CHECKING

from vlc_mm.cli.runs import add_run_arguments, closing_process_group, load_run_config
from vlc_mm.errors import InputError

if TYPE_CHECKING:
    from mmengine.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm train`."""
    add_run_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help="continue from this checkpoint, or from the work folder's latest intact one",
    )
    parser.add_argument(
        '--chain', action='store_true', help="first train or resume the config's earlier stages"
    )
    parser.add_argument('--no-validate', action='store_true', help='skip validation')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help='scale the learning rate with the batch size'
    )
    parser.add_argument(
        '--no-persistent-workers', action='store_true', help='restart the loader workers each epoch'
    )


def _load_train_config(args: argparse.Namespace, file: str, **defaults: object) -> 'Config':
    """Load a config file, and apply the flags."""
    config = load_run_config(args, file, **defaults)
    if args.no_validate:
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
    if args.amp:
        wrapper = config.optim_wrapper
        wrapper.type = 'MixedPrecisionOptimWrapper'
        if wrapper.get('dtype') in ('auto', 'float32'):
            wrapper.dtype = None  # The device's own half precision.
    if args.auto_scale_lr:
        if 'base_batch_size' not in config.get('auto_scale_lr', {}):
            raise InputError(f'{args.config} has no auto_scale_lr.base_batch_size. Add it.')
        config.auto_scale_lr.enable = True
    return config


def run(args: argparse.Namespace) -> None:
    """Train the config or, with `--chain`, each of its stages in turn."""
    if args.chain and args.resume not in (None, 'auto'):
        raise InputError('--chain resumes each stage from its own folder. Drop --resume.')
    config = _load_train_config(args, args.config)
    from vlc_mm.apis import train
    from vlc_mm.training.configs import read_user_shortcuts
    from vlc_mm.training.stages import list_stage_files, train_stages

    with closing_process_group():
        if args.chain:
            shortcuts = read_user_shortcuts(args.config)
            stages = [  # A user's own stage files say for themselves where their data is.
                _load_train_config(args, file, **(shortcuts if '::' in file else {}))
                for file in list_stage_files(args.config)[:-1]
            ]
            train_stages([*stages, config], config.work_dir)
        else:
            train(config, args.resume)
