"""`vlc-mm predict`, which serves any task, and `ground`, `ask`, `caption` and `compare`.

The docstring of each command's class is its help text.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TextIO

from vlc_mm.cli import options
from vlc_mm.cli.output import ImageWriter, print_line, results_stream
from vlc_mm.errors import InputError
from vlc_mm.files import is_manifest

if TYPE_CHECKING:
    from vlc_mm.inference.model import InferenceModel
    from vlc_mm.inference.objects import BoxFilter
    from vlc_mm.inference.queries import Query, Request
    from vlc_mm.inference.results import Grounding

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


def _add_box_limits(parser: options.Parser) -> None:
    parser.add_argument(
        '--min-score',
        type=float,
        help="the least score of a box, from 0 to 1 (default: the checkpoint's threshold)",
    )
    parser.add_argument('--max-boxes', type=int, help='the most boxes for one image and phrase')


def _parse_box_limits(args: argparse.Namespace) -> 'BoxFilter':
    from vlc_mm.inference.objects import BoxFilter

    return BoxFilter(getattr(args, 'min_score', None), getattr(args, 'max_boxes', None))


def _encode_masks(result: 'Grounding') -> dict[str, Any]:
    from vlc_mm.evaluation.masks import encode_mask

    if result.min_score is None:
        return {'mask': result.encoded_mask}
    return {'mask': result.encoded_mask, 'masks': [encode_mask(mask) for mask in result.masks]}


def _open_pictures(args: argparse.Namespace, inputs: 'Request') -> ImageWriter | None:
    return ImageWriter(args.out, len(inputs.queries), inputs.paths) if args.out else None


def _print_predictions(
    args: argparse.Namespace,
    model: 'InferenceModel',
    queries: 'list[Query]',
    stream: TextIO,
    writer: ImageWriter | None,
    on_result: Callable[[Any], None] | None = None,
) -> None:
    """Print each result to `stream` as it comes, draw it with `writer`, and call `on_result`."""
    from vlc_mm.inference.batching import InferenceBatcher
    from vlc_mm.inference.predictor import run_queries

    total, done = len(queries), 0
    batcher = InferenceBatcher(model, args.batch_size, progress=True)
    result: Any
    for index, result in run_queries(batcher, args.command, queries, _parse_box_limits(args)):
        extra = _encode_masks(result) if args.json and getattr(args, 'masks', False) else {}
        if writer:
            extra['picture'] = writer.save(result.draw(), index, result.image)
        if not done and model.absence_notice:
            print_line(sys.stderr, f'note: {model.absence_notice.message}')
        if on_result:
            on_result(result)
        print_line(stream, result.to_dict() | extra if args.json else result)
        done += 1
    if done < total:
        warnings.warn(f'{total - done} of {total} inputs had no readable image.', stacklevel=1)
    if writer:
        writer.print_summary()


def _label_images(args: argparse.Namespace, inputs: 'Request', stream: TextIO) -> None:
    """Print the predictions, and write them to the file `--coco`."""
    from vlc_mm.inference.coco_labels import CocoWriter

    labels = CocoWriter(args.coco, inputs.queries, args.masks, [args.checkpoint, *args.inputs])
    writer = _open_pictures(args, replace(inputs, queries=labels.queries))
    model, limits = _load_model(args), _parse_box_limits(args)
    model.require('ground')
    with labels.record(model, limits):
        # The other outputs would lack the images that an earlier run has labelled.
        queries = labels.queries if args.json or args.out else labels.list_remaining()
        if skipped := (len(labels.queries) - len(queries)) // len(labels.texts):
            print(f'Resuming after {skipped} labelled image(s)', file=sys.stderr)
        try:
            _print_predictions(args, model, queries, stream, writer, labels.add)
        except KeyboardInterrupt:
            print('Stopped. Run the same command again to finish the file.', file=sys.stderr)
            raise
        num_images, num_boxes = labels.write()
    print_line(sys.stderr, f'Wrote {args.coco}: {num_boxes} box(es) in {num_images} image(s)')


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
            inputs = self._parse_inputs(args)
            writer = _open_pictures(args, inputs)
            _print_predictions(args, _load_model(args), inputs.queries, stream, writer)

    def _parse_inputs(self, args: argparse.Namespace) -> 'Request':
        return _parse_request(args, self.text_name, self.num_images)


class _Predict(_PredictionCommand):
    """Run a checkpoint's task, whichever it is, on images and a text."""

    inputs_usage = 'IMAGE [IMAGE ...] [TEXT]'
    inputs_help = f'{_IMAGES_HELP}; then the text, if the task reads one'

    def add_arguments(self, parser: options.Parser) -> None:
        super().add_arguments(parser)
        _add_box_limits(parser)

    def run(self, args: argparse.Namespace) -> None:
        """Load the model first, because its task says how to read the inputs."""
        with results_stream() as stream:
            model = _load_model(args)
            model.require('predict')
            text_name = 'text' if model.spec.needs_text else None
            inputs = _parse_request(args, text_name, model.spec.num_images)
            _print_predictions(args, model, inputs.queries, stream, _open_pictures(args, inputs))


class _Ground(_PredictionCommand):
    """Find what phrases refer to in images, and label the images with it."""

    inputs_usage = 'IMAGE [IMAGE ...] [PHRASE]'
    inputs_help = f'{_IMAGES_HELP}; then the phrase, unless --text gives it'
    text_name = 'phrase'

    def add_arguments(self, parser: options.Parser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--text', action='append', help='a phrase to find in every image; may be repeated'
        )
        _add_box_limits(parser)
        parser.add_argument('--coco', metavar='FILE', help='write the boxes as COCO annotations')
        parser.add_argument('--masks', action='store_true', help='add masks to --json and --coco')

    def run(self, args: argparse.Namespace) -> None:
        if args.masks and not (args.json or args.coco is not None):
            raise InputError(
                '--masks adds to the JSON. Give --json or --coco too, or draw masks with --out.'
            )
        if args.coco is None:
            super().run(args)
            return
        with results_stream() as stream:
            _label_images(args, self._parse_inputs(args), stream)

    def _parse_inputs(self, args: argparse.Namespace) -> 'Request':
        if not args.text:
            return super()._parse_inputs(args)
        for path in args.inputs:
            if not os.path.exists(os.path.expanduser(path)):
                raise InputError(
                    f'{path} does not exist. Check the path, or give each phrase in quotes after '
                    'its own --text.'
                )
        if not all(text.strip() for text in args.text):
            raise InputError('A phrase is empty. Write one after each --text.')
        from vlc_mm.inference.queries import to_product_request

        return to_product_request(args.inputs, list(dict.fromkeys(args.text)), args.image_root)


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
