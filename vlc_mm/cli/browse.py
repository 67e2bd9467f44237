"""Draw a grid of training samples, to check your data before you train.

The samples are drawn after cropping, flipping and resizing, with their file names, texts and
targets. No model is built or downloaded, so masking and Mixup are not shown. Look for boxes that
miss their object, texts that an augmentation has made untrue, and objects that are too small.

A box that the whole text refers to is green. If phrases within the text have their own boxes, the
sample's title lists the color of each phrase. Negative captions are marked `false`. For example:

    vlc-mm browse vlc_mm::vlc/vlc_siglip_grounding.py --cfg-options data_root=my_data
"""

import argparse

from vlc_mm.cli.options import CONFIG_HELP, add_cfg_options, add_custom_imports, parse_cfg_options
from vlc_mm.cli.output import ImageWriter, results_stream
from vlc_mm.errors import InputError

_MAX_COUNT = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm browse`."""
    parser.add_argument('config', help=CONFIG_HELP)
    parser.add_argument(
        '--out',
        default='sheet.png',
        metavar='FILE',
        help='the picture to write: a .png, .jpg, .webp or .pdf file (default: %(default)s)',
    )
    parser.add_argument(
        '--split',
        choices=['train', 'val', 'test'],
        help='the split to show (default: train, if the config has a training set). Cropping and '
        'flipping discard segmentation masks, so use val to see the masks',
    )
    parser.add_argument(
        '--count',
        type=int,
        default=12,
        metavar='N',
        help='the number of samples to draw, up to 100 (default: %(default)s)',
    )
    parser.add_argument(
        '--seed',
        type=int,
        default=0,
        help='the random seed that chooses the samples and their augmentation (default: '
        '%(default)s)',
    )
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
