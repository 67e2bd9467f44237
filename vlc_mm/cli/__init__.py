"""The `vlc-mm` command. Subcommands import torch only when they run."""

import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from vlc_mm import __version__
from vlc_mm.cli.options import Parser, import_custom_modules
from vlc_mm.compat.opencv import HeadlessNodeError
from vlc_mm.errors import InputError

_COMMANDS = (
    *('quickstart', 'train', 'test', 'predict', 'ground', 'ask', 'caption', 'compare', 'search'),
    *('draw', 'report', 'demo', 'export', 'convert', 'check-data', 'score-captions', 'doctor'),
)


def _one_message(error: Exception) -> str:
    """A loader's worker wraps its traceback around the message. Keep the message."""
    return re.split(rf'{InputError.__module__}\.\w+: ', str(error))[-1].strip()


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser('vlc-mm', description='VLC for OpenMMLab.')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(required=True, metavar='COMMAND')
    for name in _COMMANDS:
        module = import_module(f'{__name__}.{name.replace("-", "_")}')
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        import_custom_modules(getattr(args, 'custom_imports', ()))
        return args.run(args) or 0
    except (InputError, HeadlessNodeError) as error:
        if os.environ.get('VLC_MM_TRACEBACK'):
            raise
        print(f'error: {_one_message(error)}', file=sys.stderr)
        return 2
    except (BrokenPipeError, KeyboardInterrupt) as error:
        if args.run.__module__.endswith(('.train', '.test')):  # There, where it struck matters.
            raise
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        # The reader, such as `head`, has all that it wants. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
