"""Write a caption for photos."""

import argparse

from vlc_mm.cli import predicting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predicting.add_prediction_arguments(parser, 'IMAGE', predicting.IMAGES_HELP)


def run(args: argparse.Namespace) -> None:
    predicting.require_existing(args.inputs)
    with predicting.results_stream() as stream:
        from vlc_mm.inference.queries import request

        asked = request(args.inputs, None, False, args.image_root)
        predicting.print_predictions(args, 'caption', asked, stream)
