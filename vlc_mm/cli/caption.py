"""Write a caption for photos."""

import argparse

from vlc_mm.cli import predicting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predicting.add_prediction_arguments(parser, 'IMAGE', predicting.IMAGES_HELP)


def run(args: argparse.Namespace) -> None:
    predicting.run_command(args, 'caption', text_name=None)
