"""Write an HTML report of a grounding test: scores, error-prone words and the worst errors."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm report`."""
    parser.add_argument(
        'predictions', help='the .json, .pkl or .yaml file from `vlc-mm test --out`'
    )
    parser.add_argument('--out', default='report.html', help='the HTML file (default: %(default)s)')
    parser.add_argument(
        '--worst', type=int, default=24, metavar='N', help='how many errors to show (default: 24)'
    )
    parser.add_argument(
        '--image-root', metavar='FOLDER', help='the folder of the images, if they have moved'
    )
    parser.add_argument(
        '--parser',
        help="the spaCy model that finds nouns, or 'rules' for simple English rules (default: "
        'en_core_web_sm if it is installed, and otherwise the rules)',
    )


def run(args: argparse.Namespace) -> None:
    """Write the report."""
    from vlc_mm.analysis.report import write_report

    options = dict(worst=args.worst, image_root=args.image_root, parser=args.parser)
    write_report(args.predictions, args.out, **options)
    print(f'Wrote {args.out}.')
