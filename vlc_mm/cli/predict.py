"""Run a checkpoint's task, whichever it is, on images and a text."""

import argparse

from vlc_mm.cli import predicting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm predict`."""
    parser.usage = '%(prog)s CHECKPOINT IMAGE [IMAGE ...] [TEXT] [options]'
    inputs = f'{predicting.IMAGES_HELP}; then the text, if the task reads one'
    predicting.add_prediction_arguments(parser, 'IMAGE... TEXT', inputs)


def run(args: argparse.Namespace) -> None:
    """Load the model first, because its task says how to read the inputs."""
    with predicting.results_stream() as stream:
        model = predicting.load_model(args)
        model.require('predict')
        text_name = 'text' if model.spec.needs_text else None
        request = predicting.parse_request(args, text_name, model.spec.num_images)
        predicting.print_predictions(args, 'predict', request, stream, model=model)
