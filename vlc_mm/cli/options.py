"""The arguments that several commands share, and the functions that interpret them."""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

from vlc_mm.cli.option_values import parse_option_value
from vlc_mm.errors import InputError
from vlc_mm.files import is_manifest

CONFIG_HELP = (
    'a config file, or the name of an included config, such as vlc_mm::vlc/vlc_siglip_grounding.py'
)
CHECKPOINT_HELP = (
    'a checkpoint file, the work directory of a training run, a converted model folder, a '
    'URL, or a Hugging Face model name'
)
_CFG_OPTIONS_HELP = (
    'override settings of the config, such as `optim_wrapper.optimizer.lr=1e-4`. The keys '
    '`data_root` and `image_size` apply everywhere that they are used. Write a list as '
    '`a,b` or `[a,b]`, and put quotes around a value that contains spaces'
)
_MODEL_OPTIONS_HELP = (
    'override the image size or a setting of the model, such as `image_size=384` or '
    '`model.head.method=push`'
)


class _HelpFormatter(argparse.HelpFormatter):
    """Wraps each paragraph of a description separately, and keeps indented examples unchanged."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return '\n\n'.join(
            part if part.startswith(' ') else '\n'.join(self._split_lines(part, width))
            for part in text.split('\n\n')
        )

    def _split_lines(self, text: str, width: int) -> list[str]:
        # Flags and paths must stay whole, so that they can be copied.
        return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


class Parser(argparse.ArgumentParser):
    """An argument parser whose subcommands can accept flags between positional arguments.

    Attributes:
        intermixed: Whether to accept them. Otherwise a flag ends a list of positional arguments.
    """

    intermixed = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.formatter_class = _HelpFormatter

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
    help: str = _CFG_OPTIONS_HELP,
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
        help='a module name or a .py file that registers your own tasks, metrics or annotation '
        'formats. Repeat the flag for several modules',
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
    parser.add_argument('checkpoint', help=CHECKPOINT_HELP)
    if with_device:
        parser.add_argument(
            '--device',
            help='the device to run on, such as cpu or cuda:1 (default: a GPU if there is one)',
        )
    add_cfg_options(parser, _MODEL_OPTIONS_HELP)
    add_custom_imports(parser)


def parse_model_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return `--device` and `--cfg-options` as keyword arguments of `load_inference_model`."""
    options = {'device': getattr(args, 'device', None)}
    for key, value in parse_cfg_options(args).items():
        if key != 'image_size' and not key.startswith('model.'):
            raise InputError(f'--cfg-options got {key}. Here it takes image_size and model.KEY.')
        options[key.removeprefix('model.')] = value
    return options


def add_batch_arguments(parser: Parser, with_json: bool = True) -> None:
    """Add the flags of a command that runs a model over many images."""
    parser.add_argument(
        '--batch-size',
        type=int,
        metavar='N',
        help='the batch size (default: 8 on a CPU and 32 on a GPU)',
    )
    parser.add_argument(
        '--image-root',
        metavar='FOLDER',
        help='the folder that the image paths in a manifest are relative to (default: the folder '
        'that contains the manifest)',
    )
    if with_json:
        parser.add_argument(
            '--json',
            action='store_true',
            help='print each result as one line of JSON, and nothing else on standard output',
        )


def add_precision(parser: Parser) -> None:
    """Add `--precision`."""
    parser.add_argument(
        '--precision',
        choices=['float32', 'bfloat16', 'float16', 'int8'],
        default='float32',
        help='the numeric precision. Lower precision changes the results slightly, and is faster '
        'only on hardware that supports it. int8 runs only on a CPU (default: %(default)s)',
    )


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
    add_precision(parser)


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
