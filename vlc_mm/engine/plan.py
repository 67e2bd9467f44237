"""How a run is laid out: checked, and stated at the start of the log."""

import math
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from vlc_mm.engine.checkpoint_hook import SafeCheckpointHook
from vlc_mm.errors import InputError


def split_batch(global_batch: int, most_at_once: int, ranks: int) -> tuple[int, int]:
    """The largest micro-batch, and the accumulation steps, that make exactly `global_batch`.

    Micro-batches are equal where the ranks divide it, and otherwise differ by one sample.
    """
    if global_batch < 1 or most_at_once < 1:
        raise InputError('train_cfg.global_batch_size and batch_size must be at least 1.')
    share, rest = divmod(global_batch, ranks)
    if not rest:
        size = max(size for size in range(1, min(most_at_once, share) + 1) if share % size == 0)
        return size, share // size
    steps = math.ceil(global_batch / (ranks * most_at_once))
    if ranks * steps > global_batch:
        raise InputError(
            f'A global batch of {global_batch} leaves some of {ranks} ranks an empty step. Raise '
            'train_dataloader.batch_size or train_cfg.global_batch_size, or use fewer ranks.'
        )
    return math.ceil(global_batch / (ranks * steps)), steps


def check_plan(runner: Runner, steps: int) -> None:
    if any(scheduler.by_epoch for scheduler in runner.param_schedulers or ()):
        raise InputError(
            'A param_scheduler steps by epoch, and this loop counts updates. '
            'Add convert_to_iter_based=True to it, or by_epoch=False.'
        )
    savers = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]
    if any(hook.by_epoch for hook in savers):
        raise InputError(
            'The checkpoint hook saves by epoch, and this loop counts updates. '
            'Set its by_epoch=False, with an interval in updates.'
        )
    if not any(isinstance(hook, SafeCheckpointHook) for hook in savers):
        runner.logger.warning(
            'Nothing will be saved on a signal or before validation. '
            'Set default_hooks.checkpoint.type=SafeCheckpointHook.'
        )
    if runner.optim_wrapper._accumulative_counts not in (1, steps):
        raise InputError(
            'Accumulation follows from train_cfg.global_batch_size. Set that, and remove '
            'optim_wrapper.accumulative_counts.'
        )
    views = all_gather_object((runner.iter, len(runner.train_dataloader.dataset)))
    if len(set(views)) > 1:
        raise InputError(
            f'The ranks disagree on (updates done, samples): {sorted(set(views))}. '
            'Put the work folder on a disk that all nodes share, and give each the same data.'
        )


def _warmup_updates(scheduler: Any) -> int:
    if getattr(scheduler, 'start_factor', 1) < getattr(scheduler, 'end_factor', 1):
        return scheduler.end - scheduler.begin  # MMEngine's LinearLR.
    return getattr(scheduler, 'warmup_updates', 0)


def log_plan(runner: Runner, global_batch: int, batch_size: int, steps: int) -> None:
    wrapper, schedulers = runner.optim_wrapper, runner.param_schedulers or ()
    groups = wrapper.optimizer.param_groups
    base = next((s.base_values for s in schedulers if s.param_name == 'lr'), None)
    rates = base[: len(groups)] if base else [group['lr'] for group in groups]
    bound = 'up to ' * (global_batch != runner.world_size * batch_size * steps)
    samples = len(runner.train_dataloader.dataset)
    precision = getattr(wrapper, 'cast_dtype', None) or 'default precision'
    runner.logger.info(
        f'Global batch: {global_batch} = {runner.world_size} rank(s) x {bound}{batch_size} at once '
        f'x {steps} step(s), in {precision}\n'
        f'Updates: {runner.max_iters} ({runner.iter} done), which is '
        f'{runner.max_iters * global_batch / samples:.1f} passes over {samples} samples\n'
        f'Warm-up: {sum(map(_warmup_updates, schedulers))} updates\n'
        f'Learning rates at their peak: {min(rates):.3g} to {max(rates):.3g}'
    )
