"""The training loop of the shipped configs, in which one iteration is one optimizer update.

An update takes `global_batch_size` samples, split into micro-batches over the ranks and over
gradient accumulation steps. Every random draw is seeded by a sample's position in the run, so a
resumed run continues exactly. The loop also skips non-finite updates and unreadable images, and
saves and exits on a signal.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from mmengine.dist import all_gather_object, all_reduce, get_world_size
from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner
from mmengine.runner.utils import calc_dynamic_intervals
from mmpretrain.registry import LOOPS

from vlc_mm.engine import divergence
from vlc_mm.engine.accumulation import accumulate_gradients, set_accumulation_steps
from vlc_mm.engine.batch_plan import check_plan, log_plan, split_batch
from vlc_mm.engine.checkpoint_hook import SafeCheckpointHook
from vlc_mm.engine.data_changes import check_data_digest
from vlc_mm.engine.early_stopping import EarlyStoppingStateHook
from vlc_mm.engine.evaluation_precision import EvaluationPrecisionHook
from vlc_mm.engine.folder_lock import lock_folder
from vlc_mm.engine.loop_state import LoopState
from vlc_mm.engine.micro_batches import MicroBatchLoader, derive_seed, seed_cpu_generators
from vlc_mm.engine.min_score_hook import MinScoreHook
from vlc_mm.engine.preemption import PreemptionHook, make_signal_proof
from vlc_mm.engine.sampler import EndlessBatchSampler
from vlc_mm.engine.skipped_images import SkippedImages
from vlc_mm.engine.training_record_hook import TrainingRecordHook
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError, require_fraction

# How many more updates an fp16 loss scaler may skip while it halves its scale.
_SCALE_HALVINGS = 24


@runtime_checkable
class PreparesUpdates(Protocol):
    """A model that needs to see all of an update's data before any of it is trained on."""

    def before_update(self, batches: Sequence[tuple[dict, int]]) -> None:
        """Receive this rank's micro-batches, each with its first sample's position in the run."""


@runtime_checkable
class CountsTargets(Protocol):
    """A model whose samples differ in their number of loss terms, such as masked tokens.

    Before each micro-batch, the loop sets the model's `targets_per_batch` to that micro-batch's
    proportional part of the update's terms. Dividing the summed loss by it weighs all terms alike,
    however the update is split. It is 0 if the update is not split, and None between updates.
    The terms are counted one update ahead, while the device is busy.
    """

    def count_targets(self, samples: Sequence[Any]) -> int:
        """Return the number of loss terms in a micro-batch's data samples."""


def _mean_over_ranks(values: dict[str, Any]) -> dict[str, float]:
    """Average scalars over the ranks, with one collective and one wait for the device."""
    tensors = [torch.as_tensor(value, dtype=torch.float32) for value in values.values()]
    packed = torch.stack([tensor.to(tensors[0].device, non_blocking=True) for tensor in tensors])
    all_reduce(packed)
    totals = zip(values, packed.tolist(), strict=True)
    return {name: total / get_world_size() for name, total in totals}


@LOOPS.register_module()
class UpdateTrainLoop(IterBasedTrainLoop):
    """Trains for a number of optimizer updates, each on `global_batch_size` samples.

    `max_iters`, schedules and hook intervals all count updates. A scheduler that is written in
    epochs needs `convert_to_iter_based=True`.

    The data loader's `batch_size` is the largest micro-batch that one rank (process) may take. The
    loop splits each rank's part of the global batch into equal micro-batches that are as large as
    possible, and accumulates their gradients. If the global batch does not divide evenly among the
    ranks, some micro-batches are one sample smaller. A loss that averages over masked tokens is
    averaged over the whole update, so accumulation does not change it. To count those tokens, each
    rank keeps the data of one update in host memory.

    The sample order, augmentation and masks depend only on the seed and on a sample's position in
    the run. A resumed run therefore matches an uninterrupted one, up to rounding, with any number
    of ranks and workers. There are two exceptions. Dropout, drop path and Mixup draw different
    random numbers if the samples are split into different micro-batches. Samplers other than
    `DefaultSampler` and `InfiniteSampler` keep their order only with the same number of ranks.

    On SIGTERM, SIGUSR1 or SIGUSR2, all ranks finish the update, save, and exit with status 75. An
    interrupted validation is repeated on resume. Ctrl-C also saves, and exits with status 130.

    A model may implement the `PreparesUpdates` and `CountsTargets` protocols of this module.

    Args:
        runner: The runner that owns the loop.
        dataloader: The training loader's config, with a `sampler` and no `batch_sampler`.
        global_batch_size: The number of samples in an update, across all ranks. The default is
            `batch_size` times the number of ranks, which needs no gradient accumulation.
        max_iters: The number of updates.
        max_epochs: The number of epochs. It is used only if `max_iters` is None.
        val_begin: The first update after which validation may run.
        val_interval: The number of updates between validations. A value below 1 is a fraction of
            the run.
        dynamic_intervals: Pairs of (update, interval) that change `val_interval` from then on.
        max_skipped_images: The largest allowed fraction of unreadable images, measured over roughly
            the last 20,000 samples. Above it, the run saves and stops. Each unreadable training
            image is replaced with a random sample.
        max_skipped_updates: An update is skipped if its loss or gradient is not finite. The run
            stops after this many in a row. In fp16, 24 more are allowed if only the gradient
            overflows, so that the loss scaler can lower its scale.

    Attributes:
        batch_size: The size of a micro-batch.
        accumulation_steps: How many micro-batches each rank takes in an update.
        data_wait: Seconds that the ranks, on average, waited for data in the last update.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: dict,
        global_batch_size: int | None = None,
        max_iters: int | None = None,
        max_epochs: float | None = None,
        val_begin: int = 1,
        val_interval: float = 1000,
        dynamic_intervals: list[tuple[int, int]] | None = None,
        max_skipped_images: float = 0.1,
        max_skipped_updates: int = 10,
    ) -> None:
        if not isinstance(dataloader, dict) or dataloader.get('batch_sampler'):
            raise InputError(
                'UpdateTrainLoop forms the batches itself. Give train_dataloader as a config with '
                'a sampler and no batch_sampler.'
            )
        if val_interval <= 0 or (val_interval > 1 and val_interval % 1):
            raise InputError(
                f'train_cfg.val_interval is {val_interval}. Give a number of updates or a fraction '
                'of the run, or use --no-validate.'
            )
        max_batch_size = dataloader.get('batch_size', 1)
        if global_batch_size is None:
            global_batch_size = max_batch_size * runner.world_size
        self.global_batch_size = global_batch_size
        self.batch_size, self.accumulation_steps = split_batch(
            global_batch_size, max_batch_size, runner.world_size
        )
        loader = {key: value for key, value in dataloader.items() if key != 'drop_last'}
        loader.update(batch_size=self.batch_size, batch_sampler={'type': EndlessBatchSampler})
        # The parent's constructor would start the workers before the resume position is known.
        BaseLoop.__init__(self, runner, loader)

        self._max_iters = self._count_updates(max_iters, max_epochs)
        # The runner converts epochs to iterations by the loader's length.
        epoch_length = math.ceil(len(self.dataloader.dataset) / global_batch_size)
        batch_sampler = self.dataloader.batch_sampler
        batch_sampler.epoch_length = epoch_length
        batch_sampler.global_batch_size = global_batch_size
        batch_sampler.accumulation_steps = self.accumulation_steps
        if global_batch_size % runner.world_size and not batch_sampler.has_standard_sampler:
            raise InputError(
                f'A global batch of {global_batch_size} does not divide among {runner.world_size} '
                'ranks, as this sampler needs. Use DefaultSampler, or change the ranks.'
            )
        self._max_epochs = math.ceil(self._max_iters / epoch_length)
        self._epoch = self._iter = 0
        if val_interval < 1:
            val_interval = math.ceil(round(val_interval * self._max_iters, 6))
        if val_begin > self._max_iters:
            runner.logger.warning('train_cfg.val_begin is past the end, so nothing is validated.')
        self.val_begin, self.val_interval = val_begin, int(val_interval)
        self.stop_training = False
        self.dynamic_milestones, self.dynamic_intervals = calc_dynamic_intervals(
            self.val_interval, dynamic_intervals
        )
        require_fraction('train_cfg.max_skipped_images', max_skipped_images, closed=True)
        self.max_skipped_images = max_skipped_images
        self.max_skipped_updates = max_skipped_updates
        self.data_wait = 0.0
        self._preemption = PreemptionHook()
        hooks = TrainingRecordHook(), EarlyStoppingStateHook(), EvaluationPrecisionHook()
        for hook in (self._preemption, *hooks):
            runner.register_hook(hook)
        MinScoreHook.add_to(runner)
        if (scaling := runner.auto_scale_lr) and 'base_batch_size' in scaling:
            # The runner scales by the loader's batch, and knows nothing of accumulation.
            loader_fraction = max_batch_size * runner.world_size / global_batch_size
            base = scaling['base_batch_size'] * loader_fraction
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
        """Return the resumed state, or a new one, and move the sampler to its position."""
        runner = self.runner
        batch_sampler = self.dataloader.batch_sampler
        size = len(self.dataloader.dataset)
        batch = self.global_batch_size
        state = LoopState.load_from(runner.message_hub) if self.iter else None
        if state is None:
            seed = int(all_gather_object(getattr(batch_sampler.sampler, 'seed', runner.seed))[0])
            state = LoopState(seed, self.iter * batch, size, batch)
        check_data_digest(runner, self.dataloader.dataset, same_size=state.dataset_size == size)
        if (state.dataset_size, state.global_batch_size) != (size, batch):
            runner.logger.warning(
                f'The run had {state.dataset_size} samples, {state.global_batch_size} per update. '
                f'It now has {size} and {batch}, so it will differ from an uninterrupted run.'
            )
            state.dataset_size, state.global_batch_size = size, batch
        state.attach_to(runner.message_hub)
        batch_sampler.sampler.seed = state.seed
        batch_sampler.start = state.position
        return state

    def run(self) -> Any:
        """Train from the current update to `max_iters`, and return the model."""
        runner = self.runner
        check_plan(runner, self.accumulation_steps)
        set_accumulation_steps(runner, self.accumulation_steps)
        log_plan(runner, self.global_batch_size, self.batch_size, self.accumulation_steps)
        self._state = self._restore_state()
        if runner.val_loop is not None:
            loader = runner.val_dataloader
            loader.worker_init_fn = make_signal_proof(loader.worker_init_fn)
        with (
            lock_folder(runner.work_dir),
            self._preemption.catch_signals(),
            self._preemption.exit_on_preemption(runner),
        ):
            runner.call_hook('before_train')
            self._skipped = SkippedImages(runner, self._state, self.max_skipped_images)
            self._validate_if_due()
            self._train()
            self._skipped.summarise()
            runner.call_hook('after_train')
        return runner.model

    def _train(self) -> None:
        runner, state = self.runner, self._state
        num_updates = max(0, self.max_iters - self.iter)
        task, steps = unwrap_model(runner.model), self.accumulation_steps
        is_split = steps * runner.world_size > 1
        count = task.count_targets if is_split and isinstance(task, CountsTargets) else None
        loader = MicroBatchLoader(self.dataloader, state.seed, steps, num_updates, count)
        self._targets = _mean_over_ranks({'targets': loader.upcoming_targets})['targets']
        runner.call_hook('before_train_epoch')
        while self.iter < self.max_iters and not self.stop_training:
            runner.model.train()
            signalled = self._update(loader)
            error = self._skipped.limit_error
            if signalled or error or state.validation_due or self.stop_training:
                self._save()
            if error:
                raise error
            if signalled and (self.iter < self.max_iters or state.validation_due):
                self._preemption.log_and_exit(runner)
            self._validate_if_due()
        runner.call_hook('after_train_epoch')

    def _save(self) -> None:
        for hook in self.runner.hooks:
            if isinstance(hook, SafeCheckpointHook):
                hook.save_now(self.runner)

    def _is_validation_due(self, update: int) -> bool:
        stage = bisect.bisect(self.dynamic_milestones, update + 1) - 1
        self.val_interval = self.dynamic_intervals[stage]
        is_scheduled = update % self.val_interval == 0 or update == self.max_iters
        return is_scheduled and update >= self.val_begin and self.runner.val_loop is not None

    def _validate_if_due(self) -> None:
        is_due = self._state.validation_due
        self._state.validation_due = False
        if is_due and self.runner.val_loop is not None:
            seed_cpu_generators(derive_seed(self._state.seed, 'validation', self.runner.rank))
            self.runner.val_loop.run()

    def _update(self, loader: MicroBatchLoader) -> bool:
        """Run one optimizer update, and return whether any rank has received a signal."""
        runner, state = self.runner, self._state
        batch = loader.upcoming[0].data  # Hooks run once per update, with its first micro-batch.
        runner.call_hook('before_train_iter', batch_idx=self.iter, data_batch=batch)
        skipped = [entry for micro_batch in loader.upcoming for entry in micro_batch.skipped]
        logs = self._accumulate(loader)
        norm = divergence.compute_gradient_norm(runner.model)
        # The loop's own values share one collective with the losses.
        status: dict[str, Any] = dict(_norm=norm, _skipped=len(skipped), _wait=loader.wait_seconds)
        status.update(_signalled=self._preemption.requested, _targets=loader.upcoming_targets)
        logs = _mean_over_ranks({**status, **logs})
        status = {name: logs.pop(name) for name in status}

        self._step_or_skip(logs, status['_norm'], batch)
        self._skipped.record(skipped, any_rank_skipped=bool(status['_skipped']))
        self.data_wait, self._targets = status['_wait'], status['_targets']
        state.position += self.global_batch_size
        state.validation_due = self._is_validation_due(self.iter + 1)
        counts = dict(skipped_images=state.skipped_images, skipped_updates=state.skipped_updates)
        outputs = {name: value for name, value in logs.items() if math.isfinite(value)}
        outputs.update({name: count for name, count in counts.items() if count})
        runner.call_hook('after_train_iter', batch_idx=self.iter, data_batch=batch, outputs=outputs)
        self._iter += 1
        return bool(status['_signalled'])

    def _accumulate(self, loader: MicroBatchLoader) -> dict[str, Any]:
        """Compute the gradients of the next update, and return this rank's logged values."""
        runner = self.runner
        task = unwrap_model(runner.model)
        if isinstance(task, PreparesUpdates):
            with runner.optim_wrapper.optim_context(task):
                task.before_update([(batch.data, batch.position) for batch in loader.upcoming])

        def prepare_batches() -> Iterator[tuple[Any, float]]:
            for batch in loader.take_update():
                seed = derive_seed(self._state.seed, 'batch', batch.position)
                seed_cpu_generators(seed)
                if torch.cuda.is_initialized():
                    torch.cuda.manual_seed(seed)
                weight = batch.size * runner.world_size / self.global_batch_size
                task.targets_per_batch = self._targets * weight
                yield batch.data, weight

        logs = accumulate_gradients(runner.model, runner.optim_wrapper, prepare_batches())
        task.targets_per_batch = None
        return logs

    def _step_or_skip(self, logs: dict[str, float], grad_norm: float, batch: Any) -> None:
        """Step the optimizer if the loss and the gradient are finite, else skip or stop."""
        runner, state, wrapper = self.runner, self._state, self.runner.optim_wrapper
        if math.isfinite(logs['loss']) and math.isfinite(grad_norm):
            wrapper.step()
            wrapper.zero_grad()
            state.skipped_in_a_row = 0
            return
        state.skipped_updates += 1
        state.skipped_in_a_row += 1
        # Under fp16, a gradient that overflows is how the loss scaler finds its scale.
        scaled = hasattr(wrapper, 'loss_scaler') and wrapper.loss_scaler.is_enabled()
        overflow = scaled and math.isfinite(logs['loss'])
        patience = self.max_skipped_updates + (_SCALE_HALVINGS if overflow else 0)
        if state.skipped_in_a_row >= patience or divergence.find_nonfinite_weight(runner.model):
            raise InputError(divergence.diagnose(runner, logs, state.skipped_in_a_row, batch))
        if overflow:
            wrapper.step()  # The scaler skips it, and lowers the scale.
        else:
            reason = divergence.describe_nonfinite(logs)
            runner.logger.warning(f'Skipping update {self.iter + 1}: {reason}.')
        wrapper.zero_grad()
