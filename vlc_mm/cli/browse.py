"""Draw a config's samples as the model will see them, with their texts and targets."""

import argparse

from vlc_mm.cli.options import add_cfg_options, add_custom_imports, parse_cfg_options
from vlc_mm.cli.output import ImageWriter, results_stream
from vlc_mm.errors import InputError

_MAX_COUNT = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm browse`."""
    parser.add_argument('config', help='a config file, or a shipped one: vlc_mm::vlc/NAME.py')
    parser.add_argument('--out', default='sheet.png', help='the picture (default: %(default)s)')
    parser.add_argument(
        '--split', choices=['train', 'val', 'test'], help='default: train, if the config trains'
    )
    parser.add_argument('--count', type=int, default=12, help='how many samples (default: 12)')
    parser.add_argument('--seed', type=int, default=0, help='chooses samples and augmentation')
    add_cfg_options(parser)
    add_custom_imports(parser)


def run(args: argparse.Namespace) -> None:
    """Draw the sheet and save it."""
    if not 1 <= args.count <= _MAX_COUNT:
        raise InputError(f'--count is {args.count}. Give 1 to {_MAX_COUNT}; --seed draws others.')
    if not 0 <= args.seed < 2**32:
        raise InputError(f'--seed is {args.seed}. Give 0 to {2**32 - 1}.')
    writer = ImageWriter(args.out, 1, [args.config])
    if not writer.is_file:
        raise InputError(f'--out {args.out} is not the name of a picture. End it with .png.')
    with results_stream():
        from vlc_mm.training.browsing import SampleBrowser
        from vlc_mm.training.configs import load_config

        browser = SampleBrowser(load_config(args.config, parse_cfg_options(args)), args.split)
        browser.refuse_replacing(args.out)
        writer.save(browser.draw(args.count, args.seed))
        writer.print_summary()
