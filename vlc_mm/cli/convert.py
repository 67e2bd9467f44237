"""Write a checkpoint as a folder with a model card, as one file, or for MMPretrain's ViT."""

import argparse

from vlc_mm.cli.options import add_custom_imports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm convert`."""
    parser.add_argument('source', help="a work folder, or a checkpoint's path or name")
    parser.add_argument(
        'target', help='a folder, a .safetensors file or, with --to mmpretrain, a .pth'
    )
    parser.add_argument('--to', choices=['vlc', 'mmpretrain'], default='vlc', help='the format')
    parser.add_argument('--answers', help='the answer list of a VQA head that has none')
    parser.add_argument('--tokenizer', help="a name, folder or vocab.txt, if it is not BERT's")
    parser.add_argument('--force', action='store_true', help='replace an existing target')
    add_custom_imports(parser)


def run(args: argparse.Namespace) -> None:
    """Write the target. With `--to mmpretrain`, also print the config lines that load it."""
    from vlc_mm.apis import convert

    config = convert(args.source, args.target, args.to, args.answers, args.tokenizer, args.force)
    print(f'Wrote {args.target}')
    if config:
        init_cfg = dict(type='Pretrained', checkpoint=args.target, prefix='backbone.')
        print(f'data_preprocessor = {config["data_preprocessor"]}')
        print(f'backbone = {dict(config["backbone"], init_cfg=init_cfg)}')
