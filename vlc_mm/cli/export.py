"""Export a grounding, image-text matching or VQA model to ONNX.

The file is saved only if ONNX Runtime gives the same outputs as PyTorch. You need the `onnx` extra
and torch 2.6 or later. For example:

    vlc-mm export my-model model.onnx
"""

import argparse
from pathlib import Path

from vlc_mm.cli.options import Parser, add_model_arguments, parse_model_options


def add_arguments(parser: Parser) -> None:
    """Add the arguments of `vlc-mm export`."""
    add_model_arguments(parser, with_device=False)
    parser.add_argument('target', help='the .onnx file to write')
    parser.add_argument('--force', action='store_true', help='replace the target if it exists')


def run(args: argparse.Namespace) -> None:
    """Write the file, and print its size, its input size and the result of the check."""
    from vlc_mm.export import export_onnx

    exported = export_onnx(args.checkpoint, args.target, args.force, **parse_model_options(args))
    megabytes = Path(args.target).expanduser().stat().st_size / 1e6
    if exported.image_size:
        size = 'height {} and width {}'.format(*exported.image_size)
    else:
        size = 'any height and width that are multiples of the patch size, one size per batch'
    differences = ', '.join(f'{name} {diff:.2g}' for name, diff in exported.differences.items())
    print(f'Wrote {args.target} ({exported.task}, {megabytes:.1f} MB)')
    print(f'It takes images of {size}')
    print(f'Greatest difference from PyTorch: {differences}')
