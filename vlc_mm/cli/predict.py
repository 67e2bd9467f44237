"""`vlc-mm predict`, which serves any task, and `ground`, `ask`, `caption` and `compare`.

The docstring of each command's class is its help text.
"""

import argparse
import warnings
from typing import TYPE_CHECKING, Any, TextIO

from vlc_mm.cli import options
from vlc_mm.cli.output import ImageWriter, print_line, results_stream
from vlc_mm.errors import InputError
from vlc_mm.files import is_manifest

if TYPE_CHECKING:
    from vlc_mm.inference.model import InferenceModel
    from vlc_mm.inference.queries import Request

_IMAGES_HELP = 'image files, folders, or a manifest (.jsonl, .json, .csv, .tsv, or a .txt of paths)'


def _parse_request(args: argparse.Namespace, text_name: str | None, num_images: int) -> 'Request':
    """Turn the positional inputs into queries of `num_images` images each."""
    images, text = options.split_inputs(args.inputs, text_name)
    if num_images == 2 and len(images) != (1 if is_manifest(images[0]) else 2):
        raise InputError('Give two images or folders and a sentence, or one manifest of pairs.')
    from vlc_mm.inference.queries import to_pair_request, to_request

    if num_images == 1:
        return to_request(images, text, bool(text_name), args.image_root)
    right = images[1] if len(images) == 2 else None
    return to_pair_request(images[0], right, text, args.image_root, bool(text_name))


def _load_model(args: argparse.Namespace) -> 'InferenceModel':
    from vlc_mm.inference.model import load_inference_model

    model = load_inference_model(args.checkpoint, **options.parse_model_options(args))
    return model.to_precision(args.precision)


def _print_predictions(
    args: argparse.Namespace, inputs: 'Request', stream: TextIO, model: 'InferenceModel | None'
) -> None:
    """Print each result to `stream` as it comes, and draw it if `--out` is given.

    Without a `model`, the checkpoint is loaded here, once `--out` has been checked.
    """
    from vlc_mm.inference.batching import InferenceBatcher
    from vlc_mm.inference.predictor import run_queries

    total, done = len(inputs.queries), 0
    writer = ImageWriter(args.out, total, inputs.paths) if args.out else None
    batcher = InferenceBatcher(model or _load_model(args), args.batch_size, progress=True)
    result: Any
    for index, result in run_queries(batcher, args.command, inputs.queries):
        extra = {'mask': result.encoded_mask} if getattr(args, 'masks', False) else {}
        if writer:
            extra['picture'] = writer.save(result.draw(), index, result.image)
        print_line(stream, result.to_dict() | extra if args.json else result)
        done += 1
    if done < total:
        warnings.warn(f'{total - done} of {total} inputs had no readable image.', stacklevel=1)
    if writer:
        writer.print_summary()


class _PredictionCommand:
    """A command that runs a checkpoint on images, and prints one line for each result.

    Attributes:
        inputs_usage: How the usage line shows the inputs after the checkpoint.
        inputs_help: Their help text.
        text_name: What messages call the text, or None if the task reads no text.
        num_images: The images in one query.
    """

    inputs_usage = 'IMAGE [IMAGE ...]'
    inputs_help = _IMAGES_HELP
    text_name: str | None = None
    num_images = 1

    def add_arguments(self, parser: options.Parser) -> None:
        """Add the command's arguments."""
        options.add_inference_arguments(parser, self.inputs_usage, self.inputs_help)
        parser.add_argument('--out', help='draw the results in a folder, or one in a .png or .jpg')

    def run(self, args: argparse.Namespace) -> None:
        """Check the inputs, then load the model and print its predictions."""
        with results_stream() as stream:
            inputs = _parse_request(args, self.text_name, self.num_images)
            _print_predictions(args, inputs, stream, model=None)


class _Predict(_PredictionCommand):
    """Run a checkpoint's task, whichever it is, on images and a text."""

    inputs_usage = 'IMAGE [IMAGE ...] [TEXT]'
    inputs_help = f'{_IMAGES_HELP}; then the text, if the task reads one'

    def run(self, args: argparse.Namespace) -> None:
        """Load the model first, because its task says how to read the inputs."""
        with results_stream() as stream:
            model = _load_model(args)
            model.require('predict')
            text_name = 'text' if model.spec.needs_text else None
            inputs = _parse_request(args, text_name, model.spec.num_images)
            _print_predictions(args, inputs, stream, model)


class _Ground(_PredictionCommand):
    """Find what a phrase refers to in images."""

    inputs_usage = 'IMAGE [IMAGE ...] PHRASE'
    inputs_help = f'{_IMAGES_HELP}; then the phrase'
    text_name = 'phrase'

    def add_arguments(self, parser: options.Parser) -> None:
        super().add_arguments(parser)
        parser.add_argument('--masks', action='store_true', help='add COCO RLE masks to --json')

    def run(self, args: argparse.Namespace) -> None:
        if args.masks and not args.json:
            raise InputError('--masks adds to the JSON. Give --json too, or draw masks with --out.')
        super().run(args)


class _Ask(_PredictionCommand):
    """Answer a question about images."""

    inputs_usage = 'IMAGE [IMAGE ...] QUESTION'
    inputs_help = f'{_IMAGES_HELP}; then the question'
    text_name = 'question'


class _Caption(_PredictionCommand):
    """Write a caption for each image."""


class _Compare(_PredictionCommand):
    """Say whether a sentence is true of two images, as in NLVR2."""

    inputs_usage = '(LEFT RIGHT SENTENCE | MANIFEST)'
    inputs_help = 'two images, or folders paired by file name, and a sentence; or a pair manifest'
    text_name = 'sentence'
    num_images = 2


PREDICTION_COMMANDS = dict(
    predict=_Predict(), ground=_Ground(), ask=_Ask(), caption=_Caption(), compare=_Compare()
)
