"""Find the photos of a folder that fit a text."""

import argparse

from vlc_mm.cli import predicting
from vlc_mm.cli.image_writer import ImageWriter
from vlc_mm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = '%(prog)s CHECKPOINT FOLDER TEXT [options]'
    predicting.add_model_arguments(parser)
    inputs = 'a folder, a manifest or image files; then the text'
    parser.add_argument('inputs', nargs='+', metavar='FOLDER TEXT', help=inputs)
    predicting.add_batch_arguments(parser)
    predicting.add_precision(parser)
    parser.add_argument('--top', type=int, default=5, help='how many photos to list')
    parser.add_argument('--out', help='a .png or .jpg to draw them in')
    kept = parser.add_mutually_exclusive_group()
    kept.add_argument('--index', default=True, help="the index's file; by default in VLC_MM_CACHE")
    kept.add_argument('--no-index', dest='index', action='store_false', help='keep no index')
    parser.add_argument(
        '--shortlist',
        type=int,
        default=64,
        help='with a contrastive head, score only this many nearest photos; 0 for all',
    )


def run(args: argparse.Namespace) -> None:
    images, text = predicting.images_and_text(args.inputs, 'text')
    if text is None:
        raise InputError('No text is given. Put one after the manifest, in quotes.')
    with predicting.results_stream() as stream:
        from vlc_mm.inference.predictor import Predictor
        from vlc_mm.inference.queries import request
        from vlc_mm.inference.results import draw_matches

        paths = request(images, None, False, args.image_root).paths if args.out else ()
        writer = ImageWriter(args.out, 1, paths)
        options = dict(batch_size=args.batch_size, image_root=args.image_root)
        options.update(precision=args.precision)
        predictor = Predictor(args.checkpoint, **options, **predicting.load_options(args))
        photos = images[0] if len(images) == 1 else images
        found = predictor.search(photos, text, args.top, index=args.index, shortlist=args.shortlist)
        for match in found:
            predicting.say(stream, match.to_dict() if args.json else match)
        if args.out:
            writer.add(draw_matches(found))
            writer.announce()
