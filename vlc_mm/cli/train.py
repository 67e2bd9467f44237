"""Train or fine-tune a model.

If the work directory already contains a run and you do not resume it, that run is first moved to
a subfolder. For example:

    vlc-mm train vlc_mm::vlc/vlc_siglip_grounding.py --cfg-options data_root=my_data
"""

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
        help='resume an interrupted run from CHECKPOINT. With no value, resume from the latest '
        'intact checkpoint in the work directory, or start a new run if there is none',
    )
    parser.add_argument(
        '--chain',
        action='store_true',
        help='train all stages of a multi-stage recipe in order, ending with this config. Each '
        'config names the one before it in `previous_stage`. Each stage gets a subfolder of the '
        'work directory. Run the same command again to resume',
    )
    parser.add_argument(
        '--no-validate', action='store_true', help='skip validation during training'
    )
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help='multiply the learning rate by the global batch size divided by '
        '`auto_scale_lr.base_batch_size`',
    )
    parser.add_argument(
        '--no-persistent-workers',
        action='store_true',
        help='restart the workers of a data loader for each epoch or validation',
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
