"""Find the images in a folder that best match a text.

You need a retrieval model, or a model pretrained with image-text matching. The first search builds
an index, which makes later searches faster. Each search updates the index with the images that
were added, changed or removed. To free the disk space, delete the index file. For example:

    vlc-mm search my-model photos "a red circle" --top 3
"""

import argparse

from vlc_mm.cli.options import Parser, add_inference_arguments, parse_model_options, split_inputs
from vlc_mm.cli.output import ImageWriter, print_line, results_stream
from vlc_mm.errors import InputError


def add_arguments(parser: Parser) -> None:
    """Add the arguments of `vlc-mm search`."""
    add_inference_arguments(
        parser,
        'FOLDER TEXT',
        'a folder, a manifest (a file that lists images) or image files, followed by the text '
        'in quotes',
    )
    parser.add_argument(
        '--top',
        type=int,
        default=5,
        metavar='N',
        help='the number of matches to list (default: %(default)s)',
    )
    parser.add_argument('--out', metavar='FILE', help='draw the matches in this .png or .jpg file')
    index = parser.add_mutually_exclusive_group()
    index.add_argument(
        '--index',
        default=True,
        metavar='FILE',
        help='the search index file. One file can be shared by several checkpoints and folders '
        '(default: a file in $VLC_MM_CACHE/search, or ~/.cache/vlc_mm/search)',
    )
    index.add_argument(
        '--no-index', dest='index', action='store_false', help='do not read or write a search index'
    )
    parser.add_argument(
        '--shortlist',
        type=int,
        default=64,
        metavar='N',
        help='if the model has a contrastive head, run the full model only on the N images whose '
        'embeddings are nearest to the text. Use 0 to score every image (default: '
        '%(default)s)',
    )


def run(args: argparse.Namespace) -> None:
    """Print the best matches, and draw them if `--out` is given."""
    paths, text = split_inputs(args.inputs, 'text')
    if text is None:
        raise InputError('No text is given. Put one after the manifest, in quotes.')
    with results_stream() as stream:
        from vlc_mm.inference.predictor import Predictor
        from vlc_mm.inference.queries import to_request
        from vlc_mm.inference.results import draw_matches

        if args.out:
            photos = to_request(paths, None, False, args.image_root).paths
            index = [args.index] if isinstance(args.index, str) else []
            writer = ImageWriter(args.out, 1, [*photos, *paths, *index])
        flags = {name: getattr(args, name) for name in ('batch_size', 'image_root', 'precision')}
        predictor = Predictor(args.checkpoint, **flags, **parse_model_options(args))
        images = paths[0] if len(paths) == 1 else paths  # A list would get no index.
        best = predictor.search(images, text, args.top, index=args.index, shortlist=args.shortlist)
        for match in best:
            print_line(stream, match.to_dict() if args.json else match)
        if args.out:
            writer.save(draw_matches(best))
            writer.print_summary()
