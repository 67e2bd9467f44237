"""The arguments that several commands share, and the functions that interpret them."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

from vlc_mm.cli.option_values import parse_option_value
from vlc_mm.errors import InputError
from vlc_mm.files import is_manifest


class Parser(argparse.ArgumentParser):
    """An argument parser whose subcommands can accept flags between positional arguments.

    Attributes:
        intermixed: Whether to accept them. Otherwise a flag ends a list of positional arguments.
    """

    intermixed = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse the arguments. argparse calls this method on a subcommand's parser."""
        if not self.intermixed:
            return super().parse_known_args(args, namespace)
        self.intermixed = False  # Intermixed parsing calls this method again.
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.intermixed = True


def add_cfg_options(
    parser: argparse.ArgumentParser,
    help: str = 'override the config; data_root and image_size apply wherever they are used',
) -> None:
    """Add `--cfg-options`, which `parse_cfg_options` and `parse_model_options` read."""
    parser.add_argument(
        '--cfg-options', nargs='+', action='extend', default=[], metavar='KEY=VALUE', help=help
    )


def parse_cfg_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return `--cfg-options` as a dict with dotted keys."""
    options = {}
    for option in args.cfg_options:
        key, equals, text = option.partition('=')
        if not (key and equals):
            raise InputError(
                f'--cfg-options got {option!r}. Write KEY=VALUE, in quotes if it has spaces.'
            )
        options[key] = parse_option_value(key, text)
    return options


def add_custom_imports(parser: argparse.ArgumentParser) -> None:
    """Add `--custom-imports`, whose modules `main` imports before it runs the command."""
    parser.add_argument(
        '--custom-imports',
        action='append',
        default=[],
        metavar='MODULE',
        help='a module or .py file that registers your own tasks or formats; may be repeated',
    )


def import_custom_modules(names: Sequence[str]) -> None:
    """Import modules, given by name or as `.py` files. The working folder is searched too."""
    for name in names:
        path = Path(name).expanduser()
        folder, module = (path.parent, path.stem) if path.suffix == '.py' else (Path(), name)
        sys.path.append(str(folder.absolute()))
        try:
            with redirect_stdout(sys.stderr):  # The standard output is for results.
                file = import_module(module).__file__
        except Exception as error:  # A module is a program, and can raise anything.
            raise InputError(
                f'--custom-imports {name} cannot be imported ({type(error).__name__}: {error}). '
                "Give a .py file, or a module's name."
            ) from error
        if path.suffix == '.py' and Path(file or '').resolve() != path.resolve():
            raise InputError(f'{name} is hidden by another module named {module}. Rename it.')


def add_model_arguments(parser: Parser, with_device: bool = True) -> None:
    """Add the checkpoint, and the flags of a command that builds a model from it alone."""
    parser.intermixed = True
    parser.add_argument('checkpoint', help="a file, a run's work folder, or a Hugging Face name")
    if with_device:
        parser.add_argument('--device', help='such as cpu or cuda:1 (default: a GPU, if any)')
    add_cfg_options(parser, 'image_size=SIDE, or a model.KEY such as model.head.method=push')
    add_custom_imports(parser)


def parse_model_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return `--device` and `--cfg-options` as keyword arguments of `load_inference_model`."""
    options = {'device': getattr(args, 'device', None)}
    for key, value in parse_cfg_options(args).items():
        if key != 'image_size' and not key.startswith('model.'):
            raise InputError(f'--cfg-options got {key}. Here it takes image_size and model.KEY.')
        options[key.removeprefix('model.')] = value
    return options


def add_batch_arguments(parser: Parser) -> None:
    """Add the flags of a command that runs a model over many images."""
    parser.add_argument('--batch-size', type=int, help='default: 8 on a CPU and 32 on a GPU')
    parser.add_argument('--image-root', help="the folder of a manifest's images, if not beside it")
    parser.add_argument('--json', action='store_true', help='print one JSON object per line')


def add_inference_arguments(parser: Parser, inputs_usage: str, inputs_help: str) -> None:
    """Add the arguments of a command that takes a checkpoint, then images and perhaps a text.

    Args:
        parser: The command's parser.
        inputs_usage: How the usage line shows what follows the checkpoint, which is `args.inputs`.
        inputs_help: The help text of those inputs.
    """
    parser.usage = f'%(prog)s CHECKPOINT {inputs_usage} [options]'
    add_model_arguments(parser)
    parser.add_argument('inputs', nargs='+', metavar=inputs_usage, help=inputs_help)
    add_batch_arguments(parser)
    parser.add_argument(
        '--precision',
        choices=['float32', 'bfloat16', 'float16', 'int8'],
        default='float32',
        help='lower precision is faster and changes the results slightly; int8 needs a CPU',
    )


def split_inputs(inputs: list[str], text_name: str | None) -> tuple[list[str], str | None]:
    """Separate the positional inputs into paths, which must exist, and the text after them.

    Args:
        inputs: Images, folders or manifests, and then the text.
        text_name: What messages call the text, such as 'question', or None if there is no text.

    Returns:
        The paths and the text. The text is also None if all inputs are manifests.
    """
    paths, text = inputs, None
    if text_name and not all(map(is_manifest, inputs)):
        *paths, text = inputs
        # Only a file counts as a forgotten text: a phrase such as "cats" may well name a folder.
        if not paths or (os.path.isfile(text) and '.' in text):
            raise InputError(f'No {text_name} is given. Put one after the images, in quotes.')
    for path in paths:
        if not os.path.exists(os.path.expanduser(path)):
            raise InputError(
                f'{path} does not exist. Check the path, and put a text of several words in quotes.'
            )
    if text is not None and not text.strip():
        raise InputError(f'The {text_name} is empty. Write one.')
    return paths, text
