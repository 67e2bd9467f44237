"""Runs the GPU tests within a time limit, and keeps the outcomes of those that finished."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_OUTCOME = re.compile(r'^(tests/\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED)\b', re.MULTILINE)


def run_tests(root: Path, on_gpu: bool, slow: bool, log: Path, seconds: float) -> dict[str, Any]:
    """Run the tests that need a GPU or, in a rehearsal, their versions for the CPU.

    Args:
        root: The clone.
        on_gpu: Whether there is a GPU.
        slow: Run the tests that are marked slow, or else the others.
        log: The file for pytest's output.
        seconds: The time limit.

    Returns:
        The `status` of the whole, and each finished test's outcome under `outcomes`.
    """
    marks = f'{"gpu" if on_gpu else "not gpu"} and {"slow" if slow else "not slow"}'
    tests = 'tests/gpu' if on_gpu else 'tests/gpu/test_gpu.py'
    command = [sys.executable, '-m', 'pytest', '-v', '-p', 'no:cacheprovider', '-m', marks, tests]
    environment = dict(os.environ, VLC_MM_TEST_GPU='1', PYTEST_DISABLE_PLUGIN_AUTOLOAD='1')
    with log.open('w') as file:
        process = subprocess.Popen(command, cwd=root, env=environment, stdout=file, stderr=file)
    try:
        status = 'failed' if process.wait(seconds) else 'passed'
    except subprocess.TimeoutExpired:
        status = 'out of time'
        process.send_signal(signal.SIGINT)  # pytest then prints the failures so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
    finally:
        process.kill()
    outcomes = {name: word.lower() for name, word in _OUTCOME.findall(log.read_text())}
    has_failed = {'failed', 'error'} & {*outcomes.values()}
    return dict(status='failed' if has_failed else status, outcomes=outcomes)
