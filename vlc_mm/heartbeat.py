"""Keeps the ranks in touch through work that some finish long before others.

A rank that waits in one collective for ten minutes is killed by NCCL, and cannot hear a signal.
Inside `keep_in_touch`, busy ranks call `beat` between small steps, and idle ranks answer each beat.
So no collective lasts long, and a dead rank is still noticed.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

import torch
from mmengine.dist import all_reduce

_Result = TypeVar('_Result')
BEAT_SECONDS = 10.0

# Whoever catches signals sets this to a function that says whether one has arrived.
signal_source: ContextVar[Callable[[], bool]] = ContextVar('signal_source', default=bool)
_next_beat: ContextVar[float | None] = ContextVar('next_beat', default=None)


class Preempted(BaseException):
    """A signal has reached some rank during long work. Every rank raises this together."""


def _exchange(is_busy: bool) -> bool:
    """Return whether any rank is still busy. If so, and one has had a signal, all stop."""
    counts = torch.tensor([int(is_busy), int(signal_source.get()())])
    all_reduce(counts)
    busy, signalled = counts.tolist()
    if busy and signalled:
        raise Preempted
    return bool(busy)


def beat() -> None:
    """Contact the other ranks if that is due. It costs little, and nothing outside the context."""
    if (due := _next_beat.get()) is not None and time.monotonic() >= due:
        _exchange(is_busy=True)
        _next_beat.set(time.monotonic() + BEAT_SECONDS)


@contextmanager
def keep_in_touch() -> Iterator[None]:
    """Let `beat` reach the other ranks, and wait for them at the end. Every rank must enter this.

    The block must make no collective of its own.

    Raises:
        Preempted: If a signal has arrived by the time of a beat. Quicker work is always finished.
    """
    token = _next_beat.set(time.monotonic() + BEAT_SECONDS)
    try:
        yield
    finally:
        _next_beat.reset(token)
    while _exchange(is_busy=False):
        pass


def run_while_beating(action: Callable[[], _Result]) -> _Result:
    """Run `action` in a thread, and beat meanwhile. This is for code that cannot call `beat`."""
    outcome: Future[_Result] = Future()

    def work() -> None:
        _next_beat.set(None)  # Only the caller's thread may use the process group.
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor's thread would keep a preempted process from exiting.
    threading.Thread(target=copy_context().run, args=[work], daemon=True).start()
    while not wait([outcome], timeout=0.1).done:
        beat()
    return outcome.result()
