"""What the commands that predict share: flags, plain warnings, printing and pictures."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO

from vlc_mm.cli.image_writer import ImageWriter
from vlc_mm.cli.options import add_cfg_options, add_custom_imports, model_options
from vlc_mm.errors import InputError

if TYPE_CHECKING:
    from vlc_mm.inference.model import InferenceModel
    from vlc_mm.inference.queries import Request

IMAGES_HELP = 'image files, folders, or a manifest (.jsonl, .json, .csv, .tsv, or a .txt of paths)'


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    vars(parser)['intermixed'] = True
    parser.add_argument('checkpoint', help="a file, a run's work folder, or a Hugging Face name")
    parser.add_argument('--device', help='such as cpu or cuda:1; by default a GPU if there is one')
    add_cfg_options(parser, 'image_size=SIDE, or a model.KEY such as model.head.method=push')
    add_custom_imports(parser)


def add_batch_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--batch-size', type=int, help='8 on a CPU and 32 on a GPU by default')
    parser.add_argument('--image-root', help="where a manifest's images are, if not beside it")
    parser.add_argument('--json', action='store_true', help='print one JSON object a line')


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--precision',
        choices=['float32', 'bfloat16', 'float16', 'int8'],
        default='float32',
        help='fewer bits are faster and move the results a little; int8 is for a CPU',
    )


def add_prediction_arguments(parser: argparse.ArgumentParser, metavar: str, inputs: str) -> None:
    add_model_arguments(parser)
    parser.add_argument('inputs', nargs='+', metavar=metavar, help=inputs)
    add_batch_arguments(parser)
    add_precision(parser)
    parser.add_argument('--out', help='draw: a .png or .jpg for one result, or else a folder')


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return {'device': args.device, **model_options(args)}


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Ours as one line each. What libraries say of their own future is not the user's concern."""

    def show(message: Warning | str, *_: Any) -> None:
        say(sys.stderr, f'warning: {message}')

    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        warnings.filterwarnings('default', category=UserWarning, module=r'vlc_mm\.')
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextmanager
def results_stream() -> Iterator[TextIO]:
    """Standard output, kept for results. MMEngine's log goes to standard error meanwhile."""
    results = sys.stdout
    with plain_warnings(), redirect_stdout(sys.stderr):
        yield results


def say(stream: TextIO, line: Any) -> None:
    from tqdm import tqdm

    text = json.dumps(line) if isinstance(line, dict) else str(line)
    encoding = stream.encoding or 'utf-8'
    beside_a_bar = stream.isatty() and sys.stderr.isatty()
    with tqdm.external_write_mode(sys.stderr) if beside_a_bar else nullcontext():
        print(text.encode(encoding, 'backslashreplace').decode(encoding), file=stream, flush=True)


def is_manifest(name: str) -> bool:
    return name.lower().endswith(('.jsonl', '.ndjson', '.json', '.csv', '.tsv', '.txt'))


def require_existing(paths: list[str]) -> None:
    for path in paths:
        if not os.path.exists(os.path.expanduser(path)):
            raise InputError(
                f'{path} does not exist. Check the path, and put a text of several words in quotes.'
            )


def images_and_text(inputs: list[str], noun: str) -> tuple[list[str], str | None]:
    """The last input is the text, unless manifests bring their own."""
    if all(map(is_manifest, inputs)):
        require_existing(inputs)
        return inputs, None
    *images, text = inputs
    # A phrase may well be the name of a folder, such as "cats".
    if not images or (os.path.isfile(text) and '.' in text):
        raise InputError(f'No {noun} is given. Put one after the images, in quotes.')
    require_existing(images)
    if not text.strip():
        raise InputError(f'The {noun} is empty. Write one.')
    return images, text


def parse_request(
    args: argparse.Namespace, text_name: str | None, num_images: int = 1
) -> 'Request':
    """Turn the positional inputs into queries.

    Args:
        args: The command's parsed arguments.
        text_name: What messages call the text, such as 'question', or None if there is no text.
        num_images: The images in one query.
    """
    images, text = images_and_text(args.inputs, text_name) if text_name else (args.inputs, None)
    require_existing(images)
    if num_images == 2 and len(images) != (1 if is_manifest(images[0]) else 2):
        raise InputError('Give two images or folders and a sentence, or one manifest of pairs.')
    from vlc_mm.inference.queries import pair_request, request

    if num_images == 1:
        return request(images, text, bool(text_name), args.image_root)
    right = images[1] if len(images) == 2 else None
    return pair_request(images[0], right, text, args.image_root, bool(text_name))


def load_model(args: argparse.Namespace) -> 'InferenceModel':
    """Load the checkpoint on the device and at the precision that the flags ask for."""
    from vlc_mm.inference.model import load_inference_model

    return load_inference_model(args.checkpoint, **load_options(args)).to_precision(args.precision)


def print_predictions(
    args: argparse.Namespace,
    command: str,
    request: 'Request',
    stream: TextIO,
    model: 'InferenceModel | None' = None,
) -> None:
    """Print each result to `stream` as it comes, and draw it if `--out` is given.

    Without a `model`, the checkpoint is loaded here, once `--out` has been checked.
    """
    from vlc_mm.inference.batching import InferenceBatcher
    from vlc_mm.inference.predictor import run_queries

    total, done = len(request.queries), 0
    writer = ImageWriter(args.out, total, request.paths)
    batcher = InferenceBatcher(model or load_model(args), args.batch_size, progress=True)
    result: Any
    for index, result in run_queries(batcher, command, request.queries):
        extra = {'mask': result.encoded_mask} if getattr(args, 'masks', False) else {}
        if args.out:
            extra['picture'] = writer.add(result.draw(), index, result.image)
        say(stream, result.to_dict() | extra if args.json else result)
        done += 1
    if done < total:
        warnings.warn(f'{total - done} of {total} had no readable image.', stacklevel=1)
    writer.announce()


def run_command(
    args: argparse.Namespace, command: str, text_name: str | None, num_images: int = 1
) -> None:
    """Run the subcommand of one kind of task. See `parse_request` for the other arguments."""
    with results_stream() as stream:
        print_predictions(args, command, parse_request(args, text_name, num_images), stream)
