"""Hooks that make a run misbehave, or show what it did. `custom_imports` names this module."""

import atexit
import json
import os
import signal
import time
from pathlib import Path

import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from vlc_mm import heartbeat


@HOOKS.register_module()
class Dawdle(Hook):
    """Says that training runs, then slows it, so that a signal finds it unfinished."""

    def __init__(self, restarts=1):
        self.attempt = int(os.environ.get('SLURM_RESTART_COUNT', 0))
        self.slow = self.attempt < restarts

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if self.slow:
            Path(runner.work_dir, f'running_{self.attempt}').touch()
            time.sleep(1)


@HOOKS.register_module()
class SignalSelf(Hook):
    def __init__(self, update, name='SIGTERM', stage='train', rank=0, group=False):
        self.moment, self.number, self.group = (update, stage, rank), getattr(signal, name), group

    def before_train(self, runner):
        self._before_iter(runner, 0, mode='cache')

    def _before_iter(self, runner, batch_idx, data_batch=None, mode='train'):
        if (runner.iter + (mode == 'train'), mode, runner.rank) != self.moment:
            return
        if not self.group:
            os.kill(os.getpid(), self.number)
        elif os.fork() == 0:  # From another process, as Slurm does.
            os.killpg(0, self.number)
            os._exit(0)
        else:
            os.wait()


@HOOKS.register_module()
class SignalWhileLeaving(Hook):
    def before_run(self, runner):
        def signal_at_the_notice(record):
            if 'Stopped by a signal' in str(record.msg):
                os.kill(os.getpid(), signal.SIGTERM)
            return True

        runner.logger.addFilter(signal_at_the_notice)


@HOOKS.register_module()
class SignalWhileScoring(Hook):
    """Signals rank 0 in its `count`th forward pass of a retrieval."""

    def __init__(self, count, name='SIGTERM'):
        self.left, self.number = count, getattr(signal, name)

    def _before_epoch(self, runner, mode='train'):
        def count(*_):
            self.left -= 1
            if self.left == 0 and runner.rank == 0:
                os.kill(os.getpid(), self.number)

        if mode != 'train':
            getattr(runner.model, 'module', runner.model).itm_head.register_forward_hook(count)


@HOOKS.register_module()
class PoisonLoss(Hook):
    def __init__(self, updates, rank=0):
        self.updates, self.rank = updates, rank

    def before_train(self, runner):
        model = getattr(runner.model, 'module', runner.model)
        loss = model.loss

        def poisoned(*arguments):
            bad = runner.iter + 1 in self.updates and runner.rank == self.rank
            return {k: v * torch.nan if bad else v for k, v in loss(*arguments).items()}

        model.loss = poisoned


@HOOKS.register_module()
class Witness(Hook):
    """Writes each rank's gradient exchanges, optimiser size and final weights."""

    def before_train(self, runner):
        self.exchanges = 0

        def count(state, bucket):
            self.exchanges += bucket.is_last()
            return allreduce_hook(None, bucket)

        runner.model.register_comm_hook(None, count)

    def after_train(self, runner):
        optimizer = runner.optim_wrapper.optimizer
        states = getattr(optimizer, 'optim', optimizer).state.values()
        facts = dict(
            exchanges=self.exchanges,
            moments=sum(state['exp_avg'].numel() for state in states if 'exp_avg' in state),
            weights=sum(float(p.detach().double().sum()) for p in runner.model.parameters()),
        )
        Path(runner.work_dir, f'rank_{runner.rank}.json').write_text(json.dumps(facts))


@HOOKS.register_module()
class SlowUpload(Hook):
    """Rank 0's logger is slow to close. Each rank notes whether it had, as that rank exits."""

    def before_train(self, runner):
        done = Path(runner.work_dir, 'uploaded')
        if runner.rank == 0:
            runner.visualizer.close = lambda: (time.sleep(2), done.touch())

        def note():
            facts = dict(uploaded=done.exists(), in_group=torch.distributed.is_initialized())
            Path(runner.work_dir, f'exit_{runner.rank}.json').write_text(json.dumps(facts))

        atexit.register(note)


@HOOKS.register_module()
class ScriptedScores(Hook):
    """Makes the validation after update `best` the best, and a later `best` better still."""

    def __init__(self, best):
        self.best = best

    def after_val_epoch(self, runner, metrics):
        metrics['mlm_loss'] = 1 / self.best + abs(runner.iter - self.best)


@HOOKS.register_module()
class Hang(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        Path(runner.work_dir, 'hanging').touch()
        time.sleep(600)


@HOOKS.register_module()
class QuickBeats(Hook):
    def before_run(self, runner):
        heartbeat.BEAT_SECONDS = 0


@HOOKS.register_module()
class EndlessMetric(Hook):
    """Rank 0's metric never returns. Once it has begun, it signals rank 1."""

    def before_val(self, runner):
        pids = all_gather_object(os.getpid())

        def compute_metrics(results):
            os.kill(pids[1], signal.SIGTERM)
            time.sleep(600)

        runner.val_evaluator.metrics[0].compute_metrics = compute_metrics


@HOOKS.register_module()
class Straggle(Hook):
    """Rank 0 lets rank 1 get 20 batches into a test, pauses, and notes how far it has come."""

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        folder = Path(runner.work_dir)
        if runner.rank == 1:
            (folder / f'batch_{batch_idx}').touch()
        elif batch_idx == 0:
            while not (folder / 'batch_19').exists():
                time.sleep(0.02)
            time.sleep(0.5)
            (folder / 'lead').write_text(str(len([*folder.glob('batch_*')]) - 1))


@HOOKS.register_module()
class KnowPeakOnOneRank(Hook):
    priority = 'HIGHEST'

    def before_train(self, runner):
        for hook in runner.hooks:
            if hasattr(hook, 'peak_tflops'):
                hook.peak_tflops = 0.1 if runner.rank == 0 else None
