"""Check annotations and images before queueing a job, and build their index."""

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
    parser.add_argument('target', metavar='FILE_OR_CONFIG', help='also a folder or a pattern')
    parser.add_argument('--format', metavar='NAME', help="a file's format; detected by default")
    parser.add_argument(
        '--box-format',
        choices=('xywh', 'xyxy', 'cxcywh'),
        help="what the four numbers of a file's boxes are; by default, as its format has them",
    )
    parser.add_argument(
        '--box-units',
        choices=('pixels', 'fraction', 'percent'),
        help="what a file's boxes are measured in; pixels by default",
    )
    parser.add_argument('--images', help="the folder of a file's images, if not found near it")
    parser.add_argument('--no-images', action='store_true', help='decode no image')
    parser.add_argument('--json', action='store_true', help='print one JSON object')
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
