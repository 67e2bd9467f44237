"""Evaluate a checkpoint on a test set.

Give a config and a checkpoint. Or give only the work directory of a training run, to evaluate that
run with its own config. For example:

    vlc-mm test work_dirs/my_run --out predictions.json
"""

import argparse
from pathlib import Path

from vlc_mm.cli.options import CONFIG_HELP, Parser
from vlc_mm.cli.runs import add_run_arguments, closing_process_group, load_run_config
from vlc_mm.errors import InputError


def add_arguments(parser: Parser) -> None:
    """Add the arguments of `vlc-mm test`."""
    add_run_arguments(parser, f'{CONFIG_HELP}. You can instead give the work directory of a run')
    parser.usage = '%(prog)s (CONFIG CHECKPOINT | WORK_DIR) [options]'
    parser.intermixed = True
    parser.add_argument(
        'checkpoint',
        nargs='?',
        help='the weights to evaluate. Leave this out if the first argument is a work directory',
    )
    parser.add_argument(
        '--out',
        metavar='FILE',
        help='save the predictions or the metrics to a .json, .pkl or .yaml file',
    )
    parser.add_argument(
        '--out-item',
        choices=['metrics', 'pred'],
        help='whether --out saves the metrics or the predictions (default: pred)',
    )
    parser.add_argument(
        '--show-dir',
        metavar='FOLDER',
        help='draw the predictions of a grounding model, and save the pictures in this folder',
    )
    parser.add_argument(
        '--show', action='store_true', help='show pictures of the predictions in a window'
    )
    parser.add_argument(
        '--interval',
        type=int,
        default=1,
        metavar='N',
        help='with --show or --show-dir, draw every Nth sample (default: %(default)s)',
    )
    parser.add_argument(
        '--wait-time',
        type=float,
        default=2,
        metavar='SECONDS',
        help='with --show, how long to show each picture (default: %(default)s)',
    )


def _use_own_config(args: argparse.Namespace) -> None:
    """Fill in the config, given only a work directory or a checkpoint in one."""
    from vlc_mm.checkpoints.latest import LAST
    from vlc_mm.engine.config_dump import find_training_config

    path = Path(args.config).expanduser()
    folder = path if path.is_dir() else path.parent
    if path.suffix == '.py' or not (folder / LAST).is_file():
        runs = sorted(path.glob(f'*/{LAST}')) if path.is_dir() else []
        hint = f'a folder in it, such as {runs[-1].parent}, or ' if runs else ''
        raise InputError(
            f"{args.config} is neither a training run's work directory nor a checkpoint in one. "
            f'Give {hint}a config and a checkpoint: vlc-mm test CONFIG CHECKPOINT'
        )
    args.config, args.checkpoint = str(find_training_config(folder)), str(path)
    args.work_dir = args.work_dir or str(folder)


def run(args: argparse.Namespace) -> None:
    """Load the config, apply the flags, and evaluate the checkpoint."""
    if args.out_item and not args.out:
        raise InputError('--out-item says what to write. Add --out FILE to say where.')
    if args.interval < 1:
        raise InputError(f'--interval is {args.interval}. Give 1 or more.')
    if args.checkpoint is None:
        _use_own_config(args)
    config = load_run_config(args, args.config)
    from vlc_mm.apis import evaluate

    if args.amp:
        config.test_cfg.fp16 = True
    if args.show or args.show_dir:
        hook = config.get('default_hooks', {}).get('visualization')
        if hook is None:
            raise InputError(
                f'{args.config} has no default_hooks.visualization, so there is nothing to draw. '
                'Remove --show and --show-dir.'
            )
        hook.update(enable=True, out_dir=args.show_dir, interval=args.interval)
        hook.update(show=args.show, wait_time=args.wait_time)
    with closing_process_group():
        evaluate(config, args.checkpoint, args.out, args.out_item or 'pred')
