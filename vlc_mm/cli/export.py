"""Write a grounding, matching or VQA checkpoint as ONNX, checked against PyTorch."""

import argparse
from pathlib import Path

from vlc_mm.cli.options import add_cfg_options, add_custom_imports, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', help='a file, a work folder or a Hugging Face name')
    parser.add_argument('target', help='an .onnx file')
    parser.add_argument('--force', action='store_true', help='replace an existing target')
    add_cfg_options(parser)
    add_custom_imports(parser)


def run(args: argparse.Namespace) -> None:
    from vlc_mm.export import export_onnx

    exported = export_onnx(args.checkpoint, args.target, args.force, **model_options(args))
    megabytes = Path(args.target).expanduser().stat().st_size / 1e6
    if exported.image_size:
        size = 'height {} and width {}'.format(*exported.image_size)
    else:
        size = 'any height and width in whole patches, the same throughout a batch'
    differences = ', '.join(f'{name} {gap:.2g}' for name, gap in exported.differences.items())
    print(f'Wrote {args.target} ({exported.task}, {megabytes:.1f} MB)')
    print(f'It takes images of {size}')
    print(f'Greatest difference from PyTorch: {differences}')
