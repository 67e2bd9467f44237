"""Splits the global batch into micro-batches, and checks and logs that plan before training."""

import math
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from vlc_mm.engine.checkpoint_hook import SafeCheckpointHook
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.models import VLCPretraining

# The paper's recipes make well under this many passes over the data that they were made for.
_MANY_PASSES = 300


def split_batch(global_batch: int, max_batch_size: int, ranks: int) -> tuple[int, int]:
    """Choose the largest micro-batches that add up to exactly `global_batch` over all ranks.

    Args:
        global_batch: The number of samples in an update.
        max_batch_size: The largest micro-batch allowed.
        ranks: The number of ranks.

    Returns:
        The micro-batch size and the number of accumulation steps. If the ranks do not divide the
        global batch, some micro-batches are one sample smaller than that size.
    """
    if global_batch < 1 or max_batch_size < 1:
        raise InputError('train_cfg.global_batch_size and batch_size must be at least 1.')
    per_rank, remainder = divmod(global_batch, ranks)
    if not remainder:
        size = max(n for n in range(1, min(max_batch_size, per_rank) + 1) if per_rank % n == 0)
        return size, per_rank // size
    steps = math.ceil(global_batch / (ranks * max_batch_size))
    if ranks * steps > global_batch:
        raise InputError(
            f'A global batch of {global_batch} leaves some of {ranks} ranks an empty step. Raise '
            'train_dataloader.batch_size or train_cfg.global_batch_size, or use fewer ranks.'
        )
    return math.ceil(global_batch / (ranks * steps)), steps


def check_plan(runner: Runner, accumulation_steps: int) -> None:
    """Raise `InputError` if the runner's settings or ranks do not suit `UpdateTrainLoop`."""
    if any(scheduler.by_epoch for scheduler in runner.param_schedulers or ()):
        raise InputError(
            'A param_scheduler steps by epoch, and this loop counts updates. '
            'Add convert_to_iter_based=True to it, or by_epoch=False.'
        )
    checkpoint_hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
    if any(hook.by_epoch for hook in checkpoint_hooks):
        raise InputError(
            'The checkpoint hook saves by epoch, and this loop counts updates. '
            'Set its by_epoch=False, with an interval in updates.'
        )
    if not any(isinstance(hook, SafeCheckpointHook) for hook in checkpoint_hooks):
        runner.logger.warning(
            'Nothing will be saved on a signal or before validation. '
            'Set default_hooks.checkpoint.type=SafeCheckpointHook.'
        )
    if runner.optim_wrapper._accumulative_counts not in (1, accumulation_steps):
        raise InputError(
            'Accumulation follows from train_cfg.global_batch_size. Set that, and remove '
            'optim_wrapper.accumulative_counts.'
        )
    progress = all_gather_object((runner.iter, len(runner.train_dataloader.dataset)))
    if len(set(progress)) > 1:
        raise InputError(
            f'The ranks disagree on (updates done, samples): {sorted(set(progress))}. '
            'Put the work directory on a disk that all nodes share, and give each the same data.'
        )


def _count_warmup_updates(scheduler: Any) -> int:
    if getattr(scheduler, 'start_factor', 1) < getattr(scheduler, 'end_factor', 1):
        return scheduler.end - scheduler.begin  # MMEngine's LinearLR.
    return getattr(scheduler, 'warmup_updates', 0)


def _warn_of_many_passes(runner: Runner, passes: float) -> None:
    remedy = 'Lower train_cfg.max_iters or max_epochs, or add data.'
    if isinstance(unwrap_model(runner.model), VLCPretraining):
        remedy += " The paper's schedule is for millions of pairs. For a shorter one, see "
        remedy += 'vlc_base_pretrain_one_node.py in docs/gpus.md.'
    runner.logger.warning(
        f'The run makes {passes:,.0f} passes over its data, and may spend most of its time '
        f'overfitting. {remedy}'
    )


def log_plan(runner: Runner, global_batch: int, batch_size: int, steps: int) -> None:
    """Log the batch layout, the precision, the run's length, the warm-up and the learning rates."""
    schedulers = runner.param_schedulers or ()
    groups = runner.optim_wrapper.optimizer.param_groups
    peak_lrs = next((s.base_values for s in schedulers if s.param_name == 'lr'), None)
    learning_rates = peak_lrs[: len(groups)] if peak_lrs else [group['lr'] for group in groups]
    bound = '' if global_batch == runner.world_size * batch_size * steps else 'up to '
    samples = len(runner.train_dataloader.dataset)
    passes = runner.max_iters * global_batch / samples
    precision = getattr(runner.optim_wrapper, 'cast_dtype', None) or 'default precision'
    extremes = dict.fromkeys(f'{rate:.3g}' for rate in (min(learning_rates), max(learning_rates)))
    runner.logger.info(
        f'Global batch: {global_batch} = {runner.world_size} rank(s) x {bound}{batch_size} at once '
        f'x {steps} step(s), in {precision}\n'
        f'Updates: {runner.max_iters} ({runner.iter} done), which is '
        f'{passes:.1f} passes over {samples} samples\n'
        f'Warm-up: {sum(map(_count_warmup_updates, schedulers))} updates\n'
        f'Learning rates at their peak: {" to ".join(extremes)}'
    )
    if passes > _MANY_PASSES:
        _warn_of_many_passes(runner, passes)
