"""A training loop whose iteration is one optimiser update."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import torch
from mmengine.dist import all_gather_object, all_reduce
from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner
from mmengine.runner.utils import calc_dynamic_intervals
from mmpretrain.registry import LOOPS

from vlc_mm.engine import divergence
from vlc_mm.engine.accumulation import accumulate, count_in_updates
from vlc_mm.engine.checkpoint_hook import SafeCheckpointHook
from vlc_mm.engine.micro_batches import MicroBatchLoader, derive_seed, seed_host
from vlc_mm.engine.plan import check_plan, log_plan, split_batch
from vlc_mm.engine.preemption import PreemptionHook, surviving_signals
from vlc_mm.engine.sampler import EndlessBatchSampler
from vlc_mm.engine.skipped_images import SkippedImages
from vlc_mm.engine.state import LoopState
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError, require_fraction

_SCALE_HALVINGS = 24


def _mean_over_ranks(values: dict[str, Any], ranks: int) -> dict[str, float]:
    """One exchange, and one wait for the device, for all of `values`."""
    tensors = [torch.as_tensor(value, dtype=torch.float32) for value in values.values()]
    packed = torch.stack([tensor.to(tensors[0].device, non_blocking=True) for tensor in tensors])
    all_reduce(packed)
    return {name: total / ranks for name, total in zip(values, packed.tolist(), strict=True)}


@LOOPS.register_module()
class UpdateTrainLoop(IterBasedTrainLoop):
    """`max_iters`, schedules and intervals all count updates of `global_batch_size` samples.

    The loader's `batch_size` is the most that a rank takes at once; accumulation makes up the rest.

    Args:
        global_batch_size: Samples in an update, over all ranks. Default: no accumulation.
        max_iters: The number of updates.
        max_epochs: The length in passes over the data, used where `max_iters` is None.
        max_skipped_images: The share of draws that may meet an unreadable image.
        max_skipped_updates: This many updates in a row that are not finite stop the run.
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
        max_skipped_images: float = 0.1,
        max_skipped_updates: int = 10,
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
        stream = self.dataloader.batch_sampler
        stream.epoch_length = epoch_length
        stream.global_batch_size, stream.steps = global_batch_size, self.steps
        if global_batch_size % runner.world_size and not stream.is_standard:
            raise InputError(
                f'A global batch of {global_batch_size} does not divide among {runner.world_size} '
                'ranks, as this sampler needs. Use DefaultSampler, or change the ranks.'
            )
        self._max_epochs = math.ceil(self._max_iters / epoch_length)
        self._epoch = self._iter = 0
        self.val_begin, self.val_interval = val_begin, val_interval
        self.stop_training = False
        self.dynamic_milestones, self.dynamic_intervals = calc_dynamic_intervals(
            val_interval, dynamic_intervals
        )
        self.max_skipped_images = require_fraction(
            'train_cfg.max_skipped_images', max_skipped_images, closed=True
        )
        self.max_skipped_updates = max_skipped_updates
        self.data_wait = 0.0
        self._preemption = PreemptionHook()
        runner.register_hook(self._preemption)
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

    def _restore_state(self) -> LoopState:
        runner, stream = self.runner, self.dataloader.batch_sampler
        size, batch = len(self.dataloader.dataset), self.global_batch_size
        state = LoopState.stored_in(runner.message_hub) if self.iter else None
        if state is None:
            seed = int(all_gather_object(getattr(stream.sampler, 'seed', runner.seed))[0])
            state = LoopState(seed, self.iter * batch, size, batch)
        if (state.dataset_size, state.global_batch_size) != (size, batch):
            runner.logger.warning(
                f'The run had {state.dataset_size} samples, {state.global_batch_size} an update. '
                f'It now has {size} and {batch}, so it will differ from an unbroken one.'
            )
            state.dataset_size, state.global_batch_size = size, batch
        state.keep_in(runner.message_hub)
        stream.sampler.seed, stream.start = state.seed, state.position
        return state

    def run(self) -> Any:
        runner = self.runner
        check_plan(runner, self.steps)
        count_in_updates(runner.optim_wrapper, runner.model, self.steps, self.iter, self.max_iters)
        log_plan(runner, self.global_batch_size, self.batch_size, self.steps)
        self._state = self._restore_state()
        self._skipped = SkippedImages(runner, self._state, self.max_skipped_images)
        if runner.val_loop is not None:
            loader = runner.val_dataloader
            loader.worker_init_fn = surviving_signals(loader.worker_init_fn)
        with self._preemption.listening():
            runner.call_hook('before_train')
            self._validate_if_due()
            self._train()
            self._skipped.summarise()
            runner.call_hook('after_train')
        return runner.model

    def _train(self) -> None:
        runner, state = self.runner, self._state
        feed = MicroBatchLoader(
            self.dataloader, state.seed, self.steps, max(0, self.max_iters - self.iter)
        )
        runner.call_hook('before_train_epoch')
        while self.iter < self.max_iters and not self.stop_training:
            runner.model.train()
            signalled = self._update(feed)
            excess = self._skipped.excess
            if signalled or excess or state.validation_due or self.stop_training:
                self._save()
            if excess:
                raise excess
            if signalled and (self.iter < self.max_iters or state.validation_due):
                self._preemption.leave(runner)
            self._validate_if_due()
        runner.call_hook('after_train_epoch')

    def _save(self) -> None:
        for hook in self.runner.hooks:
            if isinstance(hook, SafeCheckpointHook):
                hook.save_now(self.runner)

    def _is_validation_due(self, done: int) -> bool:
        stage = bisect.bisect(self.dynamic_milestones, done + 1) - 1
        self.val_interval = self.dynamic_intervals[stage]
        due = done % self.val_interval == 0 or done == self.max_iters
        return due and done >= self.val_begin and self.runner.val_loop is not None

    def _validate_if_due(self) -> None:
        due, self._state.validation_due = self._state.validation_due, False
        if due and self.runner.val_loop is not None:
            seed_host(derive_seed(self._state.seed, 'validation', self.runner.rank))
            self.runner.val_loop.run()

    def _update(self, feed: MicroBatchLoader) -> bool:
        """Hooks run once, and see the first micro-batch. Returns whether any rank was signalled."""
        runner, state, first = self.runner, self._state, feed.upcoming[0].data
        runner.call_hook('before_train_iter', batch_idx=self.iter, data_batch=first)
        skipped = [entry for batch in feed.upcoming for entry in batch.skipped]
        logs = self._accumulate(feed)
        norm = divergence.gradient_norm(runner.model)
        facts: dict[str, Any] = dict(_norm=norm, _skipped=len(skipped), _wait=feed.waited)
        facts.update(_signalled=self._preemption.requested)
        logs = _mean_over_ranks({**facts, **logs}, runner.world_size)
        facts = {name: logs.pop(name) for name in facts}

        self._step_or_skip(logs, facts['_norm'], first)
        self._skipped.record(skipped, any_rank_skipped=bool(facts['_skipped']))
        self.data_wait = facts['_wait']
        state.position += self.global_batch_size
        state.validation_due = self._is_validation_due(self.iter + 1)
        counts = {name: getattr(state, name) for name in ('skipped_images', 'skipped_updates')}
        outputs = {name: value for name, value in logs.items() if math.isfinite(value)}
        outputs.update({name: count for name, count in counts.items() if count})
        runner.call_hook('after_train_iter', batch_idx=self.iter, data_batch=first, outputs=outputs)
        self._iter += 1
        return bool(facts['_signalled'])

    def _accumulate(self, feed: MicroBatchLoader) -> dict[str, Any]:
        runner = self.runner
        task = unwrap_model(runner.model)
        if hasattr(task, 'before_update'):
            with runner.optim_wrapper.optim_context(task):
                task.before_update([(batch.data, batch.position) for batch in feed.upcoming])
        targets = 0.0
        if hasattr(task, 'count_targets') and self.steps * runner.world_size > 1:
            own = sum(task.count_targets(batch.data['data_samples']) for batch in feed.upcoming)
            targets = _mean_over_ranks({'targets': own}, runner.world_size)['targets']

        def seeded() -> Iterator[tuple[Any, float]]:
            for batch in feed.take_update():
                seed = derive_seed(self._state.seed, 'batch', batch.position)
                seed_host(seed)
                if torch.cuda.is_initialized():
                    torch.cuda.manual_seed(seed)
                weight = batch.size * runner.world_size / self.global_batch_size
                task.targets_per_batch = targets * weight
                yield batch.data, weight

        logs = accumulate(runner.model, runner.optim_wrapper, seeded())
        task.targets_per_batch = None
        return logs

    def _step_or_skip(self, logs: dict[str, float], gradient_norm: float, batch: Any) -> None:
        runner, state, wrapper = self.runner, self._state, self.runner.optim_wrapper
        if math.isfinite(logs['loss']) and math.isfinite(gradient_norm):
            wrapper.step()
            wrapper.zero_grad()
            state.skipped_in_a_row = 0
            return
        state.skipped_updates += 1
        state.skipped_in_a_row += 1
        # Under fp16, a gradient that overflows is how the loss scaler finds its scale.
        scaled = hasattr(wrapper, 'loss_scaler') and wrapper.loss_scaler.is_enabled()
        overflow = scaled and math.isfinite(logs['loss'])
        patience = self.max_skipped_updates + _SCALE_HALVINGS * overflow
        if state.skipped_in_a_row >= patience or divergence.find_nonfinite_weight(runner.model):
            raise InputError(divergence.diagnose(runner, logs, state.skipped_in_a_row, batch))
        if overflow:
            wrapper.step()  # The scaler skips it, and lowers the scale.
        else:
            runner.logger.warning(f'Skipping update {self.iter + 1}: {divergence.describe(logs)}.')
        wrapper.zero_grad()
