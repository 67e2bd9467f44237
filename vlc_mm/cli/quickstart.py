"""Pretrain, fine-tune and test a tiny VLC on drawn scenes, with no download."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', default='work_dirs/quickstart', help='where everything goes')
    parser.add_argument(
        '--scale', type=float, default=1.0, help='multiplies the numbers of scenes and updates'
    )


def run(args: argparse.Namespace) -> None:
    from vlc_mm.training.quickstart import quickstart

    quickstart(args.work_dir, args.scale)
