"""Pretrain, fine-tune and test a tiny VLC on synthetic scenes, with no download."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm quickstart`."""
    parser.add_argument('--work-dir', default='work_dirs/quickstart', help='the output folder')
    parser.add_argument('--scale', type=float, default=1.0, help='multiplies scenes and iterations')


def run(args: argparse.Namespace) -> None:
    """Run the quickstart."""
    from vlc_mm.training.quickstart import quickstart

    quickstart(args.work_dir, args.scale)
