"""Say whether a sentence is true of two photos, as in NLVR2."""

import argparse

from vlc_mm.cli import predicting
from vlc_mm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s CHECKPOINT (LEFT RIGHT SENTENCE | MANIFEST) [options]'
    inputs = 'two images, or folders paired by file name, and a sentence; or a manifest of pairs'
    predicting.add_prediction_arguments(parser, 'LEFT RIGHT SENTENCE', inputs)


def run(args: argparse.Namespace) -> None:
    images, text = predicting.images_and_text(args.inputs, 'sentence')
    if len(images) != (1 if predicting.is_manifest(images[0]) else 2):
        raise InputError('Give two images or folders and a sentence, or one manifest of pairs.')
    with predicting.results_stream() as stream:
        from vlc_mm.inference.queries import pair_request

        right = images[1] if len(images) == 2 else None
        asked = pair_request(images[0], right, text, args.image_root)
        predicting.print_predictions(args, 'compare', asked, stream)
