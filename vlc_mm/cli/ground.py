"""Find what a phrase refers to in photos."""

import argparse

from vlc_mm.cli.predicting import IMAGES_HELP, add_prediction_arguments, run_command
from vlc_mm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s CHECKPOINT IMAGE [IMAGE ...] PHRASE [options]'
    add_prediction_arguments(parser, 'IMAGE... PHRASE', f'{IMAGES_HELP}; then the phrase')
    parser.add_argument(
        '--masks', action='store_true', help="add COCO's run-length masks to --json"
    )


def run(args: argparse.Namespace) -> None:
    if args.masks and not args.json:
        raise InputError('--masks adds to the JSON. Give --json too, or draw masks with --out.')
    run_command(args, 'ground', 'phrase')
