"""Answer a question about photos."""

import argparse

from vlc_mm.cli.predicting import IMAGES_HELP, add_prediction_arguments, predict_with_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s CHECKPOINT IMAGE [IMAGE ...] QUESTION [options]'
    add_prediction_arguments(parser, 'IMAGE... QUESTION', f'{IMAGES_HELP}; then the question')


def run(args: argparse.Namespace) -> None:
    predict_with_text(args, 'ask', 'question')
