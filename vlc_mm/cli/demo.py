"""Serve a page on which to drop a photo and type a phrase."""

import argparse

from vlc_mm.cli import predicting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predicting.add_model_arguments(parser)
    parser.add_argument('--host', default='127.0.0.1', help='by default this machine alone')
    parser.add_argument('--port', type=int, help='by default the first free one from 7860')


def run(args: argparse.Namespace) -> None:
    from vlc_mm.inference.demo import serve

    with predicting.plain_warnings():
        serve(args.checkpoint, args.host, args.port, **predicting.load_options(args))
