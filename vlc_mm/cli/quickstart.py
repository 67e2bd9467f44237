"""Pretrain, fine-tune and test a tiny VLC on synthetic scenes.

You need no GPU, and nothing is downloaded.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm quickstart`."""
    parser.add_argument(
        '--work-dir',
        default='work_dirs/quickstart',
        metavar='FOLDER',
        help='the folder for the data, configs, checkpoints and scores (default: %(default)s)',
    )
    parser.add_argument(
        '--scale',
        type=float,
        default=1.0,
        help='multiply the number of scenes and of training iterations by this factor. Use a small '
        'value, such as 0.01, for a fast trial (default: %(default)s)',
    )


def run(args: argparse.Namespace) -> None:
    """Run the quickstart."""
    from vlc_mm.training.quickstart import quickstart

    quickstart(args.work_dir, args.scale)
