"""`vlc-mm predict`, which runs any task, and `ground`, `ask`, `caption` and `compare`.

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

_IMAGES_HELP = (
    'image files, folders (including their subfolders), or a manifest. A manifest is a '
    '.jsonl, .json, .csv or .tsv file whose rows have an `image` and, optionally, a '
    '`text` and an `id`. It can also be a .txt file of image paths'
)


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
        metavar='SCORE',
        help='for grounding, report every object that scores at least this threshold, from 0 to 1. '
        'Lower it to miss fewer objects, and raise it for fewer false positives (default: '
        'the threshold stored in the checkpoint, or only the best box if there is none)',
    )
    parser.add_argument(
        '--max-boxes',
        type=int,
        metavar='N',
        help='for grounding, report at most N boxes for each image and phrase (default: all the '
        'boxes found, up to 100). If the checkpoint has no threshold, this reports the best '
        'object and any others that score at least 0.5',
    )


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
        parser.add_argument(
            '--out',
            metavar='PATH',
            help='draw the results. Give a folder or, for a single result, a .png or .jpg file',
        )

    def run(self, args: argparse.Namespace) -> None:
        """Check the inputs, then load the model and print its predictions."""
        with results_stream() as stream:
            inputs = self._parse_inputs(args)
            writer = _open_pictures(args, inputs)
            _print_predictions(args, _load_model(args), inputs.queries, stream, writer)

    def _parse_inputs(self, args: argparse.Namespace) -> 'Request':
        return _parse_request(args, self.text_name, self.num_images)


class _Predict(_PredictionCommand):
    """Run inference with a checkpoint of any task, including your own.

    The output is the same as that of `ground`, `ask`, `caption` or `compare`, depending on the
    task. An image-text matching model prints a score, and a classifier prints a label.

    An unreadable image is reported on standard error and skipped. The exit status is 2 if no image
    can be read. For example:

        vlc-mm predict my-model photo.jpg "a red circle"
    """

    inputs_usage = 'IMAGE [IMAGE ...] [TEXT]'
    inputs_help = f'{_IMAGES_HELP}. If the task reads a text, put the text last'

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
    """Find the objects that a phrase describes (visual grounding).

    Boxes are printed as `[x1, y1, x2, y2]` in the pixels of the original image. If the checkpoint
    stores a threshold, every object that scores at least that threshold is reported, which may be
    none. Otherwise, the one best box is reported. For example:

        vlc-mm ground my-model photo.jpg "the dog" --out dog.png
        vlc-mm ground my-model photos --text dog --text "red car" --coco labels.json
    """

    inputs_usage = 'IMAGE [IMAGE ...] [PHRASE]'
    inputs_help = f'{_IMAGES_HELP}. Put the phrase last, unless --text or a manifest gives it'
    text_name = 'phrase'

    def add_arguments(self, parser: options.Parser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            '--text',
            action='append',
            metavar='PHRASE',
            help='a phrase to find in every image. Repeat the flag for several phrases',
        )
        _add_box_limits(parser)
        parser.add_argument(
            '--coco',
            metavar='FILE',
            help='write the boxes to a COCO annotation file, with one category for each phrase. '
            'This replaces a file that an earlier run wrote, including any edits that you made. '
            'If the run is interrupted, run the same command again to continue. A run with --json '
            'or --out always starts from the first image',
        )
        parser.add_argument(
            '--masks',
            action='store_true',
            help='also output masks. --json prints them in run-length encoding, and --coco writes '
            'them as polygons',
        )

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
    """Answer a question about images.

    You need a visual question answering (VQA) or answer generation model. For example:

        vlc-mm ask my-model photo.jpg "What color is the car?"
    """

    inputs_usage = 'IMAGE [IMAGE ...] QUESTION'
    inputs_help = f'{_IMAGES_HELP}. Put the question last, unless a manifest gives it'
    text_name = 'question'


class _Caption(_PredictionCommand):
    """Write a caption for each image.

    You need a captioner that has completed at least its `mle` training stage. The score is the
    probability of the caption. For example:

        vlc-mm caption my-model photos --json
    """


class _Compare(_PredictionCommand):
    """Decide whether a sentence is true of a pair of images.

    You need a model trained on NLVR2 or similar data. The score is the probability that the
    sentence is true. For example:

        vlc-mm compare my-model left.jpg right.jpg "Both images show a dog."
    """

    inputs_usage = '(LEFT RIGHT SENTENCE | MANIFEST)'
    inputs_help = (
        'two images or two folders, followed by the sentence in quotes. Images in two folders '
        'are paired by file name. You can instead give a manifest: a .jsonl, .json, .csv or '
        '.tsv file whose rows have `left`, `right` and `text`'
    )
    text_name = 'sentence'
    num_images = 2


PREDICTION_COMMANDS = dict(
    predict=_Predict(), ground=_Ground(), ask=_Ask(), caption=_Caption(), compare=_Compare()
)
