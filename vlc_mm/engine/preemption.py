"""Turns SIGTERM, Slurm's warning signal and Ctrl-C into an orderly exit of all ranks.

The signal handler only sets a flag. The ranks share that flag at points where they can all stop,
and exit with `REQUEUE_STATUS`, on which `tools/train.sbatch` requeues the job. After Ctrl-C they
raise `KeyboardInterrupt` instead.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from mmengine.dist import all_gather_object, all_reduce
from mmengine.hooks import Hook
from mmengine.runner import Runner

from vlc_mm.errors import REQUEUE_STATUS, SavedInterrupt
from vlc_mm.heartbeat import Preempted, signal_source

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT}
# A launcher forwards the terminal's Ctrl-C, so one key press can arrive twice within this time.
_ECHO_SECONDS = 1.0


def _exit_on_signal_from(parent_pid: int) -> None:
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent_pid:
        pass
    os._exit(0)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    if hasattr(signal, 'sigwaitinfo'):
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_exit_on_signal_from, args=[os.getppid()], daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def make_signal_proof(worker_init_fn: Callable[[int], None] | None) -> Callable[[int], None]:
    """Extend a `worker_init_fn` so that the worker ignores these signals unless its rank sent them.

    Slurm signals a loader's workers too, and a worker's death would end its rank before it saves.
    """
    return partial(_start_worker, worker_init_fn)


class PreemptionHook(Hook):
    """Records a signal for the training loop, and abandons a validation when one arrives.

    No work is lost then, because the loop saves before each validation.

    Attributes:
        requested: Whether this rank has received a signal.
    """

    def __init__(self) -> None:
        self.requested = False
        self._interrupt_time: float | None = None
        self._common_batches = 0

    def _handle_signal(self, number: int, _: Any) -> None:
        self.requested = True
        if number != signal.SIGINT:
            return
        if self._interrupt_time is None:
            self._interrupt_time = time.monotonic()
            # Unlike `print`, this cannot collide with a write that the signal has interrupted.
            os.write(2, b'\nSaving before stopping. Press Ctrl-C again to stop at once.\n')
        elif time.monotonic() - self._interrupt_time > _ECHO_SECONDS:
            raise KeyboardInterrupt

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Catch the signals inside the block. Off the main thread, Python cannot."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        # A script's background job ignores Ctrl-C, which is meant for the foreground.
        in_background = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        numbers = _SIGNALS - {signal.SIGINT} if in_background else _SIGNALS
        previous = {s: signal.signal(s, self._handle_signal) for s in numbers if on_main_thread}
        token = signal_source.set(lambda: self.requested)
        try:
            yield
        except SystemExit:
            # A second signal must not change the status with which the process ends.
            previous = dict.fromkeys(previous, signal.SIG_IGN)
            raise
        finally:
            signal_source.reset(token)
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def log_and_exit(self, runner: Runner, remedy: str | None = None) -> NoReturn:
        """Log why the run stops, and exit. Every rank must call this.

        Args:
            runner: The run.
            remedy: How to continue, if this is not a training run.
        """
        interrupted = any(all_gather_object(self._interrupt_time is not None))
        when = '' if remedy else f' after update {runner.iter}'
        cause = f'Ctrl-C{when}' if interrupted else f'a signal{when}, with status {REQUEUE_STATUS}'
        runner.logger.warning(f'Stopped by {cause}. {remedy or "Continue with --resume."}')
        runner.visualizer.close()
        raise SavedInterrupt if interrupted else SystemExit(REQUEUE_STATUS)

    @contextmanager
    def exit_on_preemption(self, runner: Runner, remedy: str | None = None) -> Iterator[None]:
        """Call `log_and_exit` if a signal cuts long work short. See `vlc_mm.heartbeat`."""
        try:
            yield
        except Preempted:
            self.log_and_exit(runner, remedy)

    def before_val_epoch(self, runner: Runner) -> None:
        """Find how many batches every rank has, since all must take part in each check."""
        batches = torch.tensor(len(runner.val_dataloader))
        all_reduce(batches, 'min')
        self._common_batches = int(batches)

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Exit if any rank has received a signal."""
        if batch_idx < self._common_batches:
            exit_if_preempted(runner)


def exit_if_preempted(runner: Runner) -> None:
    """Exit on all ranks if any has received a signal. Every rank must call this."""
    for hook in runner.hooks:
        if isinstance(hook, PreemptionHook):
            requests = torch.tensor(int(hook.requested))
            all_reduce(requests)
            if requests:
                with hook.catch_signals():  # No loop is listening between a chain's stages.
                    hook.log_and_exit(runner)
