"""Turns SIGTERM and Slurm's warning signal into an orderly exit of all ranks.

The signal handler only sets a flag. The ranks share that flag at points where they can all stop,
and exit with `REQUEUE_STATUS`, on which `tools/train.sbatch` requeues the job.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook
from mmengine.runner import Runner

from vlc_mm.errors import REQUEUE_STATUS

_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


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
        self._common_batches = 0

    def _handle_signal(self, *_: Any) -> None:
        self.requested = True

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Catch the signals inside the block. Off the main thread, Python cannot."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = {s: signal.signal(s, self._handle_signal) for s in _SIGNALS if on_main_thread}
        try:
            yield
        except SystemExit:
            # A second signal must not change the status with which the process ends.
            previous = dict.fromkeys(previous, signal.SIG_IGN)
            raise
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def log_and_exit(self, runner: Runner, remedy: str | None = None) -> NoReturn:
        """Log why the run stops, and exit. Outside training, `remedy` says how to continue."""
        when = '' if remedy else f' after update {runner.iter}'
        runner.logger.warning(
            f'Stopped by a signal{when}, with status {REQUEUE_STATUS}. '
            f'{remedy or "Continue with --resume."}'
        )
        runner.visualizer.close()
        raise SystemExit(REQUEUE_STATUS)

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
