"""Serve a web page and an HTTP API for trying a grounding checkpoint on your own photos."""

import argparse

from vlc_mm.cli.options import Parser, add_model_arguments, parse_model_options
from vlc_mm.cli.output import plain_warnings


def add_arguments(parser: Parser) -> None:
    """Add the arguments of `vlc-mm demo`."""
    add_model_arguments(parser)
    parser.add_argument(
        '--host',
        default='127.0.0.1',
        help='the address to listen on; the default, %(default)s, accepts only local connections',
    )
    parser.add_argument('--port', type=int, help='the port (default: the first free one from 7860)')
    parser.add_argument(
        '--max-upload-mb',
        type=int,
        default=100,
        metavar='MB',
        help='the largest file that can be uploaded, in megabytes (default: %(default)s)',
    )


def run(args: argparse.Namespace) -> None:
    """Serve the page until interrupted."""
    from vlc_mm.inference.demo import serve

    with plain_warnings():
        options = parse_model_options(args)
        serve(args.checkpoint, args.host, args.port, max_upload_mb=args.max_upload_mb, **options)
