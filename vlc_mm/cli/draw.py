"""Visualize word heat maps, box search, reconstructions, patch clusters or noun similarities."""

import argparse
import os
from pathlib import Path
from typing import Any

from vlc_mm.cli import options
from vlc_mm.cli.output import ImageWriter, print_line, results_stream


def add_arguments(parser: options.Parser) -> None:
    """Add the subcommands of `vlc-mm draw`, one for each kind of picture."""
    subparsers = parser.add_subparsers(required=True, dest='kind', metavar='KIND')

    def add_kind(name: str, summary: str, source_help: str = 'an image file') -> options.Parser:
        kind = subparsers.add_parser(name, help=summary, description=summary)
        options.add_model_arguments(kind)
        metavar = 'captions' if name == 'nouns' else 'image'
        kind.add_argument('source', metavar=metavar, help=source_help)
        kind.add_argument(
            '--out', default=f'{name}.png', help='the file to write (default: %(default)s)'
        )
        if name != 'push':
            kind.add_argument('--beside', metavar='CHECKPOINT', help='a second model to compare')
        return kind

    words = add_kind('words', 'a heat map for each word of a caption')
    words.add_argument('caption', help='a text that describes the image')
    words.add_argument(
        '--word', action='append', default=[], help='draw only this word or phrase; may be repeated'
    )

    push = add_kind(
        'push', "the steps by which the paper's PUSH search turns a heat map into a box"
    )
    push.add_argument('phrase', help='what to find in the image')

    reconstruction = add_kind(
        'reconstruction', 'masked patches, as the image decoder reconstructs them'
    )
    reconstruction.add_argument('caption', nargs='?', help='a text for the encoder to read')
    reconstruction.add_argument(
        '--mask-ratio', type=float, help='the fraction of patches to mask (default: as in training)'
    )
    reconstruction.add_argument('--seed', type=int, default=0, help='the random seed of the mask')

    clusters = add_kind('clusters', 'k-means clusters of the patch embeddings')
    clusters.add_argument(
        '--clusters', type=int, default=6, help='the number of clusters (default: 6)'
    )

    captions_help = 'the annotation file of the nocaps dataset, or a manifest with a `domain` field'
    nouns_help = 'the similarity between caption nouns and image patches, by domain (data subset)'
    nouns = add_kind('nouns', nouns_help, captions_help)
    options.add_batch_arguments(nouns)
    nouns.add_argument('--limit', type=int, help='the maximum number of captions per domain')
    nouns.add_argument(
        '--parser', help="the spaCy model that finds nouns, or 'rules' for simple English rules"
    )


def _format_table(summary: dict[str, Any]) -> str:
    """Lay out the mean cosine similarities that `draw_nouns` returns, by model and domain."""
    lines = [f'Mean cosines; nouns by {summary["parser"]}']
    for model, domains in summary['models'].items():
        lines += [model, f'  {"domain":<14}{"nouns":>8}{"every patch":>14}{"nearest patch":>16}']
        for domain, row in domains.items():
            cells = f'{row["nouns"]:>8}{row["every_patch"]:>14.3f}{row["nearest_patch"]:>16.3f}'
            lines.append(f'  {domain:<14}{cells}')
    return '\n'.join(lines)


def _list_images(captions: str, image_root: str | None) -> list[str]:
    from vlc_mm.datasets.manifests import read_captions_by_domain

    root = image_root and os.path.expanduser(image_root)
    return [record.image for record in read_captions_by_domain(Path(captions).expanduser(), root)]


def run(args: argparse.Namespace) -> None:
    """Draw the picture and save it. `nouns` also prints its means."""
    [source], _ = options.split_inputs([args.source], text_name=None)
    writer = ImageWriter(args.out, 1, [source])
    models = [args.checkpoint, args.beside] if getattr(args, 'beside', None) else [args.checkpoint]
    with results_stream() as stream:
        from vlc_mm import apis

        kwargs = options.parse_model_options(args)
        if args.kind == 'words':
            picture = apis.draw_words(models, source, args.caption, args.word, **kwargs)
        elif args.kind == 'push':
            picture = apis.draw_push(args.checkpoint, source, args.phrase, **kwargs)
        elif args.kind == 'reconstruction':
            kwargs.update(mask_ratio=args.mask_ratio, seed=args.seed)
            picture = apis.draw_reconstruction(models, source, args.caption, **kwargs)
        elif args.kind == 'clusters':
            picture = apis.draw_clusters(models, source, args.clusters, **kwargs)
        else:
            writer = ImageWriter(args.out, 1, [source, *_list_images(source, args.image_root)])
            for name in ('image_root', 'limit', 'parser', 'batch_size'):
                kwargs[name] = getattr(args, name)
            picture, summary = apis.draw_nouns(models, source, **kwargs)
            print_line(stream, summary if args.json else _format_table(summary))
        writer.save(picture, image_name=source)
        writer.print_summary()
