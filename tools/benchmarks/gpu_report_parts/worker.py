"""Measures in a child process, so that a crash or a hang costs one row and not the report."""

import math
import multiprocessing
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from unittest import SkipTest


def _describe_error(error: Exception) -> dict[str, str]:
    reason = str(error).strip().partition('\n')[0]
    if isinstance(error, SkipTest):
        return dict(status='skipped', reason=reason)
    # By the message, because torch.compile wraps torch's own exception in others.
    if isinstance(error, MemoryError) or 'out of memory' in str(error).lower():
        return dict(status='out of memory', reason=reason)
    trace = traceback.format_exc()
    return dict(status='failed', reason=f'{type(error).__name__}: {reason}', traceback=trace)


def _serve(connection: Connection, start: Callable[[], Callable[[Any], dict]]) -> None:
    try:
        measure = start()
    except Exception as error:
        connection.send(_describe_error(error))
        return
    connection.send(dict(status='ready'))
    while True:
        try:
            row = connection.recv()
        except EOFError:  # The parent was killed.
            return
        try:
            result = dict(status='measured', **measure(row))
        except Exception as error:
            result = _describe_error(error)
        connection.send(result)


class Worker:
    """A child process that measures rows, and is replaced after a failure. Use it in a `with`.

    Args:
        start: Runs in each new child, and returns the function that measures a row. That function
            raises `SkipTest` to skip one. `start` must be picklable.
        deadline: The `time.monotonic()` at which to give up.
    """

    def __init__(self, start: Callable[[], Callable[[Any], dict]], deadline: float) -> None:
        self._start = start
        self._deadline = deadline
        self._process: Any = None
        self._can_start = True

    def __enter__(self) -> 'Worker':
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def is_usable(self) -> bool:
        """Whether there is time left, and no child has failed to start."""
        return self._can_start and time.monotonic() < self._deadline

    def run(self, row: Any, seconds: float) -> dict[str, Any]:
        """Measure a row within `seconds`. Return its `status`, and its figures or a `reason`."""
        if self._process is None and (result := self._spawn())['status'] != 'ready':
            self._can_start = False
            return result
        with suppress(ConnectionError):  # A child that has died is reported below.
            self._connection.send(row)
        result = self._receive(seconds)
        if result['status'] in ('failed', 'out of time'):
            self._stop()  # After a CUDA error, every later call in that process fails too.
        return result

    def _spawn(self) -> dict[str, Any]:
        context = multiprocessing.get_context('spawn')
        self._connection, child_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(child_end, self._start))
        self._process.start()
        child_end.close()
        # Importing from a network disk can take minutes, and a second try would be no faster.
        return self._receive(math.inf)

    def _receive(self, seconds: float) -> dict[str, Any]:
        seconds = max(0.0, min(seconds, self._deadline - time.monotonic()))
        if not self._connection.poll(seconds):
            return dict(status='out of time', reason=f'it was given {seconds:.0f} s')
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            return dict(status='failed', reason=f'it ended with status {self._process.exitcode}')

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(5)
            self._connection.close()
            self._process = None
