"""Describe a checkpoint.

The command prints the task, the model size, the training data and the validation scores. It also
lists the weights that training started from, with their licenses.
"""

import argparse

from vlc_mm.cli.options import CHECKPOINT_HELP
from vlc_mm.cli.output import print_line, results_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm info`."""
    parser.add_argument('checkpoint', help=CHECKPOINT_HELP)
    parser.add_argument('--json', action='store_true', help='print the result as one JSON object')


def run(args: argparse.Namespace) -> None:
    """Print what the checkpoint's model card would say."""
    with results_stream() as stream:
        from vlc_mm.export.summary import describe, format_facts

        summary = describe(args.checkpoint)
        if args.json:
            print_line(stream, summary)
            return
        for label, lines in format_facts(summary).items():
            for index, line in enumerate(lines):
                # A checkpoint may come from anyone, and its text must not control the terminal.
                text = ''.join(char if char.isprintable() else ' ' for char in line)
                print_line(stream, f'{"" if index else label:<19}{text}')
