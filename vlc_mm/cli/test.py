"""Evaluate a checkpoint on a config's test set, or a work folder on its own."""

import argparse
from pathlib import Path

from vlc_mm.cli.options import Parser
from vlc_mm.cli.runs import add_run_arguments, closing_process_group, load_run_config
from vlc_mm.errors import InputError


def add_arguments(parser: Parser) -> None:
    """Add the arguments of `vlc-mm test`."""
    add_run_arguments(parser)
    parser.usage = '%(prog)s (CONFIG CHECKPOINT | WORK_DIR) [options]'
    parser.intermixed = True
    parser.add_argument(
        'checkpoint', nargs='?', help='the weights to evaluate; a work folder needs no config'
    )
    parser.add_argument('--out', help='a .pkl, .json or .yaml file to write')
    parser.add_argument('--out-item', choices=['metrics', 'pred'], help='default: pred')
    parser.add_argument('--show-dir', help='a folder for pictures of the predictions')
    parser.add_argument('--show', action='store_true', help='show the pictures in a window')
    parser.add_argument('--interval', type=int, default=1, help='draw every nth sample')
    parser.add_argument('--wait-time', type=float, default=2, help='seconds to show each picture')


def _use_own_config(args: argparse.Namespace) -> None:
    """Fill in the config and the work folder, given only a work folder or a checkpoint in one."""
    from vlc_mm.checkpoints.latest import LAST
    from vlc_mm.engine.config_dump import find_training_config

    path = Path(args.config).expanduser()
    folder = path if path.is_dir() else path.parent
    if path.suffix == '.py' or not (folder / LAST).is_file():
        runs = sorted(path.glob(f'*/{LAST}')) if path.is_dir() else []
        hint = f'a folder in it, such as {runs[-1].parent}, or ' if runs else ''
        raise InputError(
            f'{args.config} is neither the work folder of a training run nor a checkpoint in one. '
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
