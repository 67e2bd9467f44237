"""The `vlc-mm` command. Subcommands import torch only when they run."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from vlc_mm import __version__
from vlc_mm.cli import check_data, convert, doctor, quickstart, score_captions, test, train
from vlc_mm.compat.opencv import HeadlessNodeError
from vlc_mm.errors import InputError


def _one_message(error: Exception) -> str:
    """A loader's worker wraps its traceback around the message. Keep the message."""
    return re.split(rf'{InputError.__module__}\.\w+: ', str(error))[-1].strip()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser('vlc-mm', description='VLC for OpenMMLab.')
    parser.add_argument('--version', action='version', version=__version__)
    commands = parser.add_subparsers(required=True, metavar='COMMAND')
    for module in (train, test, check_data, convert, score_captions, doctor, quickstart):
        name = module.__name__.rpartition('.')[2].replace('_', '-')
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args) or 0
    except (InputError, HeadlessNodeError) as error:
        if os.environ.get('VLC_MM_TRACEBACK'):
            raise
        print(f'error: {_one_message(error)}', file=sys.stderr)
        return 2
