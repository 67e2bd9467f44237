"""Check a dataset's annotations and images before you train on it.

The command reads the annotations and decodes every image. It lists each faulty row as a problem,
and exits with status 1 if there is any. It also prints notes on how the data is split, what it
assumed about the data, and what training would skip. For caption datasets, the command also builds
the index that training will use. For example:

    vlc-mm check-data my_data/train.jsonl
"""

import argparse
import contextlib
import dataclasses
import json
import sys

from vlc_mm.cli.options import add_cfg_options, add_custom_imports, parse_cfg_options

_MAX_PRINTED_PROBLEMS = 20
_COUNTS = ('samples', 'images', 'boxes')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm check-data`."""
    parser.add_argument(
        'target',
        metavar='FILE_OR_CONFIG',
        help='an annotation file, a glob pattern, a folder, or a config. For a folder, each '
        'annotation file in it is checked. For a config, each of its datasets is checked with '
        'the settings of that config',
    )
    parser.add_argument(
        '--format',
        metavar='NAME',
        help='the name of the annotation format, such as coco_instances (default: detected from '
        'the file). This flag and the next three do not apply to a config',
    )
    parser.add_argument(
        '--box-format',
        choices=('xywh', 'xyxy', 'cxcywh'),
        help='the meaning of the four numbers of a box. xywh is the top left corner and the size, '
        'xyxy is two corners, and cxcywh is the center and the size (default: the convention '
        'of the annotation format)',
    )
    parser.add_argument(
        '--box-units',
        choices=('pixels', 'fraction', 'percent'),
        help='the units of the box coordinates. fraction (0 to 1) and percent (0 to 100) are '
        'relative to the width and height of the image (default: pixels)',
    )
    parser.add_argument(
        '--images',
        metavar='FOLDER',
        help='the folder that contains the images (default: search near the annotation file)',
    )
    parser.add_argument(
        '--no-images',
        action='store_true',
        help='skip decoding the images, which is faster. Boxes are still compared with the image '
        'sizes',
    )
    parser.add_argument(
        '--json',
        action='store_true',
        help='print one JSON object. Its keys are `task`, `samples`, `images`, `boxes`, `problems` '
        'and `datasets`. `samples`, `images` and `boxes` are counts, `problems` lists every '
        'problem, and `datasets` has a report for each dataset. Without this flag, at most 20 '
        'problems are printed for each dataset',
    )
    add_cfg_options(parser)
    add_custom_imports(parser)


def _print_report(report: dict) -> None:
    problems = report['problems']
    for key in ('source', 'layout', 'task', 'samples', 'images'):
        print(f'{key}: {report[key]}')
    if report['task'] == 'grounding':
        print(f'boxes: {report["boxes"]}')
    for note in report['notes']:
        print(f'note: {note}')
    print(f'problems: {len(problems)}', *problems[:_MAX_PRINTED_PROBLEMS], sep='\n  ')
    if len(problems) > _MAX_PRINTED_PROBLEMS:
        print('  ... --json lists the rest.')


def run(args: argparse.Namespace) -> int:
    """Print the reports, and return the exit status: 1 if there is any problem, or else 0."""
    with contextlib.redirect_stdout(sys.stderr):  # MMEngine logs to the standard output.
        from vlc_mm.training.data_check import check_data

        options = parse_cfg_options(args)
        reading = args.format, args.box_format, args.box_units
        results = check_data(args.target, args.images, not args.no_images, options, *reading)
    reports = [dataclasses.asdict(report) for report in results]
    problems = [problem for report in reports for problem in report['problems']]
    if args.json:
        totals = {key: sum(report[key] for report in reports) for key in _COUNTS}
        task = ', '.join(sorted({report['task'] for report in reports}))
        print(json.dumps(dict(task=task, **totals, problems=problems, datasets=reports), indent=2))
    else:
        for index, report in enumerate(reports):
            if index:
                print()
            _print_report(report)
    return 1 if problems else 0
