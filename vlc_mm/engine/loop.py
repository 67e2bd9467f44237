"""A training loop whose iteration is one optimiser update."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from mmengine.hooks import CheckpointHook
from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner
from mmengine.runner.utils import calc_dynamic_intervals
from mmpretrain.registry import LOOPS

from vlc_mm.compat.accumulation import count_in_updates, run_update
from vlc_mm.compat.batch_stream import EndlessBatchSampler
from vlc_mm.errors import InputError


def split_batch(global_batch: int, most_at_once: int, ranks: int) -> tuple[int, int]:
    """The micro-batch size and the accumulation steps that make exactly `global_batch`."""
    if global_batch < 1 or most_at_once < 1:
        raise InputError('train_cfg.global_batch_size and batch_size must be at least 1.')
    if global_batch % ranks:
        raise InputError(
            f'A global batch of {global_batch} does not divide among {ranks} ranks. '
            f'Set train_cfg.global_batch_size to a multiple of {ranks}, or change the ranks.'
        )
    share = global_batch // ranks
    size = max(size for size in range(1, min(most_at_once, share) + 1) if share % size == 0)
    return size, share // size


@LOOPS.register_module()
class UpdateTrainLoop(IterBasedTrainLoop):
    """`max_iters`, schedules and intervals all count updates of `global_batch_size` samples.

    The loader's `batch_size` is the most that a rank takes at once; accumulation makes up the rest.

    Args:
        global_batch_size: Samples in an update, over all ranks. Default: no accumulation.
        max_iters: The number of updates.
        max_epochs: The length in passes over the data, used where `max_iters` is None.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: dict,
        global_batch_size: int | None = None,
        max_iters: int | None = None,
        max_epochs: float | None = None,
        val_begin: int = 1,
        val_interval: int = 1000,
        dynamic_intervals: list[tuple[int, int]] | None = None,
    ) -> None:
        if not isinstance(dataloader, dict) or dataloader.get('batch_sampler'):
            raise InputError(
                'UpdateTrainLoop forms the batches itself. Give train_dataloader as a config with '
                'a sampler and no batch_sampler.'
            )
        if val_interval < 1:
            raise InputError('train_cfg.val_interval is below 1. Raise it, or use --no-validate.')
        most_at_once = dataloader.get('batch_size', 1)
        if global_batch_size is None:
            global_batch_size = most_at_once * runner.world_size
        self.global_batch_size = global_batch_size
        self.batch_size, self.steps = split_batch(
            global_batch_size, most_at_once, runner.world_size
        )
        loader = {key: value for key, value in dataloader.items() if key != 'drop_last'}
        loader.update(batch_size=self.batch_size, batch_sampler={'type': EndlessBatchSampler})
        # The parent's constructor would start the workers before the resume position is known.
        BaseLoop.__init__(self, runner, loader)

        self._max_iters = self._count_updates(max_iters, max_epochs)
        # The runner converts epochs to iterations by the loader's length.
        epoch_length = math.ceil(len(self.dataloader.dataset) / global_batch_size)
        self.dataloader.batch_sampler.epoch_length = epoch_length
        self._max_epochs = math.ceil(self._max_iters / epoch_length)
        self._epoch = self._iter = 0
        self.val_begin, self.val_interval = val_begin, val_interval
        self.stop_training = False
        self.dynamic_milestones, self.dynamic_intervals = calc_dynamic_intervals(
            val_interval, dynamic_intervals
        )
        if (scaling := runner.auto_scale_lr) and 'base_batch_size' in scaling:
            # The runner scales by the loader's batch, and knows nothing of accumulation.
            loader_share = most_at_once * runner.world_size / global_batch_size
            base = scaling['base_batch_size'] * loader_share
            runner.auto_scale_lr = {**scaling, 'base_batch_size': base}

    def _count_updates(self, max_iters: int | None, max_epochs: float | None) -> int:
        if max_iters is None:
            samples = (max_epochs or 0) * len(self.dataloader.dataset)
            max_iters = math.ceil(samples / self.global_batch_size)
        elif max_epochs is not None:
            self.runner.logger.warning('train_cfg has max_iters, so its max_epochs is ignored.')
        if max_iters < 1:
            raise InputError('There is nothing to train. Set train_cfg.max_iters or max_epochs.')
        return int(max_iters)

    def _refuse_other_counts(self) -> None:
        runner = self.runner
        if any(scheduler.by_epoch for scheduler in runner.param_schedulers or ()):
            raise InputError(
                'A param_scheduler steps by epoch, and this loop counts updates. '
                'Add convert_to_iter_based=True to it, or by_epoch=False.'
            )
        if any(isinstance(hook, CheckpointHook) and hook.by_epoch for hook in runner.hooks):
            raise InputError(
                'The checkpoint hook saves by epoch, and this loop counts updates. '
                'Set its by_epoch=False, with an interval in updates.'
            )
        if runner.optim_wrapper._accumulative_counts not in (1, self.steps):
            raise InputError(
                'Accumulation follows from train_cfg.global_batch_size. Set that, and remove '
                'optim_wrapper.accumulative_counts.'
            )

    def _batches(self) -> Iterator:
        """The stream from the current update on, in the order that the run began with."""
        stream, hub = self.dataloader.batch_sampler, self.runner.message_hub
        if hasattr(stream.sampler, 'seed'):
            stream.sampler.seed = hub.get_info('sampler_seed', stream.sampler.seed)
            hub.update_info('sampler_seed', stream.sampler.seed)
        stream.skipped = self.iter * self.steps
        return iter(self.dataloader)

    def run(self) -> Any:
        runner = self.runner
        self._refuse_other_counts()
        count_in_updates(runner.optim_wrapper, runner.model, self.steps, self.iter, self.max_iters)
        precision = getattr(runner.optim_wrapper, 'cast_dtype', None) or 'default precision'
        runner.logger.info(
            f'{self.max_iters} updates of {self.global_batch_size} samples: {runner.world_size} '
            f'rank(s) x {self.batch_size} at once x {self.steps} step(s), in {precision}.'
        )
        runner.call_hook('before_train')
        runner.call_hook('before_train_epoch')
        batches = self._batches()
        runner.model.train()
        while self.iter < self.max_iters and not self.stop_training:
            self._update(islice(batches, self.steps))
            self._decide_current_val_interval()
            due = self.iter % self.val_interval == 0 or self.iter == self.max_iters
            if runner.val_loop is not None and self.iter >= self.val_begin and due:
                runner.val_loop.run()
                runner.model.train()
        runner.call_hook('after_train_epoch')
        runner.call_hook('after_train')
        return runner.model

    def _update(self, batches: Iterator) -> None:
        """Hooks run once an update, and see its first micro-batch."""
        runner, first = self.runner, next(batches)
        runner.call_hook('before_train_iter', batch_idx=self.iter, data_batch=first)
        outputs = run_update(runner.model, runner.optim_wrapper, chain([first], batches))
        # A loss scaler skips such updates. Without one, the weights are already ruined.
        scaler = getattr(runner.optim_wrapper, 'loss_scaler', None)
        if not (scaler and scaler.is_enabled()) and not math.isfinite(outputs['loss']):
            raise InputError(
                f'The loss is {float(outputs["loss"])} at update {self.iter + 1}, which was not '
                'saved. Lower the learning rate, or set optim_wrapper.clip_grad.'
            )
        runner.call_hook('after_train_iter', batch_idx=self.iter, data_batch=first, outputs=outputs)
        self._iter += 1
