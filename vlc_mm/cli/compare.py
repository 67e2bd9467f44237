"""Say whether a sentence is true of two photos, as in NLVR2."""

import argparse

from vlc_mm.cli import predicting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s CHECKPOINT (LEFT RIGHT SENTENCE | MANIFEST) [options]'
    inputs = 'two images, or folders paired by file name, and a sentence; or a manifest of pairs'
    predicting.add_prediction_arguments(parser, 'LEFT RIGHT SENTENCE', inputs)


def run(args: argparse.Namespace) -> None:
    predicting.run_command(args, 'compare', 'sentence', num_images=2)
