"""Train a model."""

import argparse
from typing import TYPE_CHECKING

from vlc_mm.cli.options import add_run_arguments, config_from, leaving_together, switch_off
from vlc_mm.errors import InputError

if TYPE_CHECKING:
    from mmengine.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help="continue from this checkpoint, or from the work folder's latest whole one",
    )
    parser.add_argument(
        '--chain', action='store_true', help="train the config's earlier stages first; all resume"
    )
    parser.add_argument('--no-validate', action='store_true', help='skip validation')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help='scale the rate with the global batch'
    )
    parser.add_argument('--no-persistent-workers', action='store_true', help='restart workers')


def _config(args: argparse.Namespace, file: str) -> 'Config':
    config = config_from(args, file)
    if args.no_validate:
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
    if args.no_persistent_workers:
        switch_off(config, 'persistent_workers')
    if args.amp:
        wrapper = config.optim_wrapper
        wrapper.type = 'MixedPrecisionOptimWrapper'
        if wrapper.get('dtype') in ('auto', 'float32'):
            wrapper.dtype = None
    if args.auto_scale_lr:
        if 'base_batch_size' not in config.get('auto_scale_lr', {}):
            raise InputError(f'{args.config} has no auto_scale_lr.base_batch_size. Add it.')
        config.auto_scale_lr.enable = True
    return config


def run(args: argparse.Namespace) -> None:
    if args.chain and args.resume not in (None, 'auto'):
        raise InputError('--chain resumes each stage from its own folder. Drop --resume.')
    config = _config(args, args.config)
    from vlc_mm.apis import train
    from vlc_mm.training.stages import stage_files, train_stages

    with leaving_together():
        if args.chain:
            stages = [_config(args, file) for file in stage_files(args.config)]
            train_stages(stages, config.work_dir)
        else:
            train(config, args.resume)
