"""Answer a question about photos."""

import argparse

from vlc_mm.cli.predicting import IMAGES_HELP, add_prediction_arguments, run_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s CHECKPOINT IMAGE [IMAGE ...] QUESTION [options]'
    add_prediction_arguments(parser, 'IMAGE... QUESTION', f'{IMAGES_HELP}; then the question')


def run(args: argparse.Namespace) -> None:
    run_command(args, 'ask', 'question')
