"""Run the GPU tests, then time pretraining, grounding and retrieval beside their baselines.

It needs torch and torchvision, and takes any other missing package from the folder that
`make wheels` fills. Nothing is downloaded, and the environment is left as it was. The report is
rewritten after every row, so a run that is cut short keeps what it has. With no GPU, it rehearses
the same steps on a tiny model.

A row's name gives the job, the implementation and the batch size, such as `pretrain_eager_128`.
Each row has pairs per second, model FLOPs utilization (MFU) and peak memory. MFU is relative to the
vendor's peak, or for an unknown device to the fastest matrix product measured. A row is `skipped`
if it needs a missing package. Repeat a row that is `out of time` or `not run` with --only. The JSON
file has the traceback of a row that `failed`. The exit status is 1 if a test or a row failed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

# These use the standard library alone, since the other packages may not be there yet.
from gpu_report_parts import wheels
from gpu_report_parts.plan import plan_rows
from gpu_report_parts.report import Report
from gpu_report_parts.testing import run_tests
from gpu_report_parts.worker import Worker

ROOT = Path(__file__).resolve().parents[2]
# No step may take so long that it leaves the others no time.
_TEST_SECONDS, _ROW_SECONDS, _COMPILED_ROW_SECONDS = 120, 90, 180


def _parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument('--out', type=Path, default='work_dirs/gpu_report', help='a folder')
    parser.add_argument('--wheels', type=Path, default=ROOT / 'wheels', help="make wheels' folder")
    parser.add_argument('--seconds', type=float, default=450, help='stop after this long')
    parser.add_argument(
        '--only', nargs='+', metavar='NAME', help='"tests", or rows by the start of their names'
    )
    args = parser.parse_args()
    names = ['tests', *(row.name for on_gpu in (True, False) for row in plan_rows(on_gpu))]
    for start in args.only or ():
        if not any(name.startswith(start) for name in names):
            parser.error(f'No row starts with {start}. The rows are {", ".join(names)}.')
    return args


def _has_gpu() -> bool:
    """Ask another process, so that this one never holds the GPU."""
    code = 'import torch, torchvision; print(torch.cuda.is_available())'
    probe = subprocess.run(
        [sys.executable, '-c', code], capture_output=True, text=True, timeout=120
    )
    if probe.returncode:
        reason = probe.stderr.strip().rpartition('\n')[2]
        sys.exit(f'{sys.executable} needs torch and torchvision ({reason}). Set PYTHON to another.')
    return probe.stdout.split()[-1] == 'True'


def _prepare_environment(scratch: Path, site: Path) -> None:
    """Let the child processes import this clone and `site`, and keep them offline."""
    paths = [str(ROOT), str(site)]
    sys.path[1:1] = paths
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [*paths, os.environ.get('PYTHONPATH')])),
        PYTHONUNBUFFERED='1',
        HF_HUB_OFFLINE='1',
        VLC_MM_CACHE=str(scratch / 'cache'),
        KINETO_LOG_LEVEL='6',
    )


def _start_measuring(scratch: Path) -> Any:
    from gpu_report_parts.measuring import Measurer

    return Measurer(scratch)


def _fill_report(args: argparse.Namespace, scratch: Path, deadline: float) -> Report:
    def is_selected(name: str) -> bool:
        return name.startswith(tuple(args.only or ['']))

    def limit(seconds: float) -> float:
        return min(seconds, deadline - time.monotonic())

    def test(name: str, slow: bool, seconds: float) -> None:
        if name in report.tests and limit(seconds) > 0:
            log = args.out / f'{name}.log'
            report.add_tests(name, run_tests(ROOT, on_gpu, slow, log, limit(seconds)))

    on_gpu = _has_gpu()
    rows = [row for row in plan_rows(on_gpu) if is_selected(row.name)]
    packages = wheels.install_missing(args.wheels, site := scratch / 'site')
    _prepare_environment(scratch, site)
    report = Report(args.out, on_gpu, rows, [*filter(is_selected, ['tests', 'tests_slow'])])
    report.describe(packages)
    test('tests', False, _TEST_SECONDS)
    with Worker(partial(_start_measuring, scratch), deadline) as worker:
        for row in rows:
            if not worker.is_usable:
                break
            seconds = _COMPILED_ROW_SECONDS if row.variant == 'compiled' else _ROW_SECONDS
            result = worker.run(row, seconds)
            report.describe(result.pop('machine', {}))
            report.add_row(row, result)
    test('tests_slow', True, args.seconds)  # Most of these compile, which takes minutes.
    return report


def main() -> None:
    """Write the report and print its table. The status is 1 if a test or a row failed."""
    args = _parse_args()
    deadline = time.monotonic() + args.seconds
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Ends the children.
    with tempfile.TemporaryDirectory() as scratch:
        report = _fill_report(args, Path(scratch), deadline)
    print(f'\n{report.format_table()}\nThe report is in {args.out}.')
    sys.exit(report.has_failures)


if __name__ == '__main__':
    main()
