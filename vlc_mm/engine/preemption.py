"""Turns SIGTERM and Slurm's warning signal into an orderly exit of all ranks."""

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


def _heed_only_the_parent(parent: int) -> None:
    while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
        pass
    os._exit(0)


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    if hasattr(signal, 'sigwaitinfo'):
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_heed_only_the_parent, args=[os.getppid()], daemon=True).start()
    if then is not None:
        then(worker)


def surviving_signals(worker_init_fn: Callable[[int], None] | None) -> Callable[[int], None]:
    """Slurm signals a loader's workers too, and a worker's death would end its rank unsaved."""
    return partial(_start_worker, worker_init_fn)


class PreemptionHook(Hook):
    """Notes a signal for the loop, and leaves a validation, before which the loop has saved."""

    def __init__(self) -> None:
        self.requested = False
        self._common_batches = 0

    def _note(self, *_: Any) -> None:
        self.requested = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {s: signal.signal(s, self._note) for s in _SIGNALS if on_main_thread}
        try:
            yield
        except SystemExit:
            # A second signal must not change the status with which the process ends.
            before = dict.fromkeys(before, signal.SIG_IGN)
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def leave(self, runner: Runner, remedy: str | None = None) -> NoReturn:
        """`remedy` is for a run that is not training."""
        when = '' if remedy else f' after update {runner.iter}'
        runner.logger.warning(
            f'Stopped by a signal{when}, with status {REQUEUE_STATUS}. '
            f'{remedy or "Continue with --resume."}'
        )
        runner.visualizer.close()
        raise SystemExit(REQUEUE_STATUS)

    def before_val_epoch(self, runner: Runner) -> None:
        batches = torch.tensor(len(runner.val_dataloader))
        all_reduce(batches, 'min')
        self._common_batches = int(batches)

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if batch_idx < self._common_batches:
            exit_if_preempted(runner)


def exit_if_preempted(runner: Runner) -> None:
    """Every rank must call this. All leave if any has been signalled."""
    for hook in runner.hooks:
        if isinstance(hook, PreemptionHook):
            requests = torch.tensor(int(hook.requested))
            all_reduce(requests)
            if requests:
                with hook.listening():  # Between a chain's stages, no loop does.
                    hook.leave(runner)
