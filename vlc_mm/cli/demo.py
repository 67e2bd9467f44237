"""Serve a web page on which to try a checkpoint with your own images and phrases."""

import argparse

from vlc_mm.cli.options import Parser, add_model_arguments, parse_model_options
from vlc_mm.cli.output import plain_warnings


def add_arguments(parser: Parser) -> None:
    """Add the arguments of `vlc-mm demo`."""
    add_model_arguments(parser)
    parser.add_argument('--host', default='127.0.0.1', help='default: reachable from here only')
    parser.add_argument('--port', type=int, help='default: the first free port from 7860')


def run(args: argparse.Namespace) -> None:
    """Serve the page until interrupted."""
    from vlc_mm.inference.demo import serve

    with plain_warnings():
        serve(args.checkpoint, args.host, args.port, **parse_model_options(args))
