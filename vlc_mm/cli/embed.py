"""Save embeddings of images and texts to an .npz file.

Each image and each text is encoded separately. You can use a checkpoint of any task. For example:

    vlc-mm embed my-model photos --text "a red circle" --out features.npz
"""

import argparse
import sys
from pathlib import Path

from vlc_mm.cli import options
from vlc_mm.cli.output import results_stream
from vlc_mm.errors import InputError
from vlc_mm.files import check_output, is_manifest


def add_arguments(parser: options.Parser) -> None:
    """Add the arguments of `vlc-mm embed`."""
    parser.usage = '%(prog)s CHECKPOINT [IMAGE ...] [--text TEXT] --out FILE.npz [options]'
    options.add_model_arguments(parser)
    parser.add_argument(
        'images',
        nargs='*',
        metavar='IMAGE',
        help='image files, folders, or manifests (files that list images)',
    )
    parser.add_argument(
        '--text',
        action='append',
        default=[],
        help='a text to embed. Repeat the flag for several texts',
    )
    parser.add_argument(
        '--texts',
        metavar='FILE',
        help='a .txt file with one text on each line, or a manifest with texts',
    )
    parser.add_argument(
        '--patches',
        action='store_true',
        help='also save the embedding of every image patch. All of them are kept in memory until '
        'the file is written',
    )
    parser.add_argument('--out', required=True, metavar='FILE', help='the .npz file to write')
    options.add_batch_arguments(parser, with_json=False)
    options.add_precision(parser)


def _read_texts(file: str) -> list[str]:
    from vlc_mm.datasets.annotations.text_files import read_numbered_lines
    from vlc_mm.datasets.manifests import read_manifest

    path = Path(file).expanduser()
    if is_manifest(file) and path.suffix.lower() != '.txt':
        return [record.text for record in read_manifest(path)]
    if texts := [line.strip() for _, line in read_numbered_lines(path)]:
        return texts
    raise InputError(f'{file} is empty. Write a text on each line.')


def run(args: argparse.Namespace) -> None:
    """Check the inputs, then load the model and write the features."""
    if Path(args.out).suffix.lower() != '.npz':
        raise InputError(f'--out {args.out} is not an .npz file. End its name with .npz.')
    if not (args.images or args.text or args.texts):
        raise InputError('There is nothing to embed. Give images, --text or --texts.')
    for image in args.images:
        if not Path(image).expanduser().exists():
            raise InputError(f'{image} does not exist. Check it, or put --text before a text.')
    check_output(args.out, [args.checkpoint, *args.images, args.texts])
    with results_stream():
        from vlc_mm.inference.predictor import Predictor

        texts = [*args.text, *(_read_texts(args.texts) if args.texts else ())]
        flags = {name: getattr(args, name) for name in ('batch_size', 'image_root', 'precision')}
        predictor = Predictor(args.checkpoint, **flags, **options.parse_model_options(args))
        features = predictor.embed(args.images or None, texts or None, patches=args.patches)
        features.save(args.out)
    shapes = [f'{name} {a.shape}' for name, a in vars(features).items() if hasattr(a, 'shape')]
    print(f'Wrote {args.out}: {", ".join(shapes)}', file=sys.stderr)
