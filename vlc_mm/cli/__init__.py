"""The `vlc-mm` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`, and its docstring is its
help text. The first line of the docstring appears in the list of commands. The five prediction
commands are classes in `predict` with the same interface.

So that `--help` is fast, a subcommand imports torch, and all that needs it, only when it runs.
"""

import inspect
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from unittest import mock

from vlc_mm import __version__
from vlc_mm.cli.options import Parser, import_custom_modules
from vlc_mm.cli.predict import PREDICTION_COMMANDS
from vlc_mm.compat.opencv import HeadlessNodeError
from vlc_mm.errors import InputError, SavedInterrupt

_COMMANDS = (
    *('quickstart', 'train', 'test', *PREDICTION_COMMANDS, 'search', 'draw', 'report', 'demo'),
    *('embed', 'export', 'convert', 'info', 'check-data', 'browse', 'score-captions', 'doctor'),
)
_DESCRIPTION = (
    'Train, evaluate and run VLC vision-language models. Run `vlc-mm COMMAND --help` for '
    'the flags of a command. A mistake in your input prints one line and exits with '
    'status 2. Set `VLC_MM_TRACEBACK=1` to see the traceback instead.'
)


def _format_warning(message: object, *_: object, **__: object) -> str:
    return f'warning: {message}\n'


def build_parser() -> Parser:
    """Build the parser of `vlc-mm`, with a subparser for each command."""
    parser = Parser('vlc-mm', description=_DESCRIPTION)
    parser.add_argument('--version', action='version', version=__version__)
    subparsers = parser.add_subparsers(required=True, dest='command', metavar='COMMAND')
    for name in _COMMANDS:
        module_name = f'{__name__}.{name.replace("-", "_")}'
        command = PREDICTION_COMMANDS.get(name) or import_module(module_name)
        description = inspect.cleandoc(command.__doc__ or '')
        summary = description.partition('\n')[0]
        subparser = subparsers.add_parser(name, help=summary, description=description)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status.

    A user's mistake is printed as one line and gives status 2. If the environment variable
    `VLC_MM_TRACEBACK` is set, it is raised instead.

    Args:
        argv: The arguments after the program's name. Default: those of this process.
    """
    args = build_parser().parse_args(argv)
    try:
        with mock.patch.object(warnings, 'formatwarning', _format_warning):
            import_custom_modules(getattr(args, 'custom_imports', ()))
            return args.run(args) or 0
    except (InputError, HeadlessNodeError) as error:
        if os.environ.get('VLC_MM_TRACEBACK'):
            raise
        # A data loader's worker puts its traceback in front of the message.
        message = re.split(rf'{InputError.__module__}\.\w+: ', str(error))[-1]
        print(f'error: {message.strip()}', file=sys.stderr)
        return 2
    except SavedInterrupt:
        return 128 + signal.SIGINT
    except (BrokenPipeError, KeyboardInterrupt) as error:
        if args.command in ('train', 'test'):  # The traceback shows where the run had got to.
            raise
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        # A reader such as `head` has closed the pipe. Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
