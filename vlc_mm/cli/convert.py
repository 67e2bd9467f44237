"""Convert a checkpoint into a model that you can share.

The output loads with no network access and no other file. It contains no optimizer state, and
LoRA adapters are merged into the weights. For example:

    vlc-mm convert work_dirs/my_run my-model
"""

import argparse

from vlc_mm.cli.options import CHECKPOINT_HELP, add_custom_imports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm convert`."""
    parser.add_argument('source', help=CHECKPOINT_HELP)
    parser.add_argument(
        'target',
        help='a folder for the weights and a model card, or a single .safetensors file. With --to '
        'mmpretrain, a .pth file',
    )
    parser.add_argument(
        '--to',
        choices=['vlc', 'mmpretrain'],
        default='vlc',
        help='the format to write. vlc keeps the whole model. mmpretrain keeps only the vision '
        "weights, and prints the config that loads them into MMPretrain's VisionTransformer "
        '(default: %(default)s)',
    )
    parser.add_argument(
        '--answers',
        metavar='FILE',
        help='the answer list, such as ans2label.json, for a VQA checkpoint that does not store '
        'one',
    )
    parser.add_argument(
        '--tokenizer',
        help='the tokenizer, for a checkpoint that does not store one: a Hugging Face name, a '
        "folder or a vocab.txt (default: BERT's tokenizer)",
    )
    parser.add_argument(
        '--force',
        action='store_true',
        help='replace the target if it exists. A folder is replaced only if it contains nothing '
        'but the unedited output of this command',
    )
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
