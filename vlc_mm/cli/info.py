"""Describe a checkpoint: its task, size, data, scores, and starting weights with their licences."""

import argparse

from vlc_mm.cli.output import print_line, results_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm info`."""
    parser.add_argument('checkpoint', help='a file, work folder, model folder, URL or model name')
    parser.add_argument('--json', action='store_true', help='print one JSON object')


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
