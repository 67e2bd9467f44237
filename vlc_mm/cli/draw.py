"""Draw what a model sees: words, PUSH's steps, reconstructions, patch clusters, nouns."""

import argparse
from typing import Any

from vlc_mm.cli import predicting
from vlc_mm.cli.image_writer import ImageWriter

_KINDS = {
    'words': 'a heat map for each word of a caption',
    'push': 'the steps by which PUSH turns a heat map into a box',
    'reconstruction': 'hidden patches, as the MIM decoder fills them in',
    'clusters': 'the patches that the model finds alike',
    'nouns': "the similarity of patches to their captions' nouns, by domain",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, dest='kind', metavar='KIND')
    own = {
        name: kinds.add_parser(name, help=text, description=text) for name, text in _KINDS.items()
    }
    for name, kind in own.items():
        predicting.add_model_arguments(kind)
        source = (
            "nocaps' file, or a manifest with a domain in each row" if name == 'nouns' else None
        )
        kind.add_argument('source', metavar='captions' if source else 'image', help=source)
        kind.add_argument('--out', default=f'{name}.png', help='the picture (%(default)s)')
        if name != 'push':
            kind.add_argument('--beside', metavar='CHECKPOINT', help='a second model')
    own['words'].add_argument('caption')
    own['words'].add_argument(
        '--word', action='append', default=[], help='a word or phrase of it; by default every word'
    )
    own['push'].add_argument('phrase')
    own['reconstruction'].add_argument('caption', nargs='?', help='a text for the encoder to read')
    own['reconstruction'].add_argument('--mask-ratio', type=float, help='by default as in training')
    own['reconstruction'].add_argument('--seed', type=int, default=0, help='chooses the patches')
    own['clusters'].add_argument('--clusters', type=int, default=6, help='how many (%(default)s)')
    predicting.add_batch_arguments(own['nouns'])
    own['nouns'].add_argument('--limit', type=int, help='the most captions from each domain')
    own['nouns'].add_argument('--parser', help="a spaCy model, or 'rules'")


def _table(means: dict[str, Any]) -> str:
    lines = [f'Mean cosines; nouns by {means["parser"]}']
    for model, domains in means['models'].items():
        lines += [model, f'  {"domain":<14}{"nouns":>8}{"every patch":>14}{"nearest patch":>16}']
        for domain, own in domains.items():
            cells = f'{own["nouns"]:>8}{own["every_patch"]:>14.3f}{own["nearest_patch"]:>16.3f}'
            lines.append(f'  {domain:<14}{cells}')
    return '\n'.join(lines)


def run(args: argparse.Namespace) -> None:
    predicting.require_existing([args.source])
    writer = ImageWriter(args.out, 1, [args.source])
    models = [args.checkpoint, *filter(None, [getattr(args, 'beside', None)])]
    with predicting.results_stream() as stream:
        from vlc_mm import apis

        options = predicting.load_options(args)
        if args.kind == 'words':
            picture = apis.draw_words(models, args.source, args.caption, args.word, **options)
        elif args.kind == 'push':
            picture = apis.draw_push(args.checkpoint, args.source, args.phrase, **options)
        elif args.kind == 'reconstruction':
            masking = args.caption, args.mask_ratio, args.seed
            picture = apis.draw_reconstruction(models, args.source, *masking, **options)
        elif args.kind == 'clusters':
            picture = apis.draw_clusters(models, args.source, args.clusters, **options)
        else:
            names = ('image_root', 'limit', 'parser', 'batch_size')
            options.update({name: getattr(args, name) for name in names})
            picture, means = apis.draw_nouns(models, args.source, **options)
            predicting.say(stream, means if args.json else _table(means))
        writer.add(picture, image=args.source)
        writer.announce()
