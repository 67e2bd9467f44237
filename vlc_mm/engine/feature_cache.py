"""Computes a frozen encoder's features once, shared among the ranks, and keeps them on disk."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import barrier, broadcast_object_list
from mmengine.runner import Runner
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vlc_mm.datasets.feature_store import SHARD_SIZE, FeatureStore
from vlc_mm.engine.preemption import exit_if_preempted, surviving_signals
from vlc_mm.engine.progress import progress_bar
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError, UnreadableImageError
from vlc_mm.files import remove_partials


class _Images(Dataset):
    """What `read` gives for a row, or the reason why its image cannot be read."""

    def __init__(self, read: Callable[[int], Tensor]) -> None:
        self.read = read

    def __getitem__(self, index: int) -> Tensor | str:
        try:
            return self.read(index)
        except UnreadableImageError as error:
            return str(error)


def encode_images(
    runner: Runner,
    rows: Sequence[int],
    read: Callable[[int], Tensor],
    encode: Callable[[Tensor], Iterable],
    batch_size: int,
) -> Iterator[Any]:
    """Yield each row's result, or None with a warning where its image cannot be read.

    Args:
        read: Gives a row's image. It runs in loader workers, so it must be picklable.
        encode: Gives a result for each image of a batch. It runs in the training precision.
    """
    workers = runner.train_dataloader.num_workers
    options = dict(num_workers=workers, worker_init_fn=surviving_signals(None), collate_fn=list)
    for batch in DataLoader(_Images(read), batch_size, sampler=rows, **options):
        results: Iterator = iter(())
        if readable := [each for each in batch if isinstance(each, Tensor)]:
            if len({each.shape for each in readable}) > 1:
                raise InputError(
                    "A batch's images differ in size. Give the pipeline a StretchImage."
                )
            with torch.no_grad(), runner.optim_wrapper.optim_context(unwrap_model(runner.model)):
                results = iter(encode(torch.stack(readable)))
        for each in batch:
            if isinstance(each, str):
                runner.logger.warning(each)
            yield None if isinstance(each, str) else next(results)


def fill_feature_store(
    runner: Runner,
    folder: Path,
    total: int,
    *,
    items: str,
    setting: str,
    encoder_digest: Callable[[], str],
    shard_digest: Callable[[range], str],
    compute: Callable[[Sequence[int]], Iterator[Tensor | None]],
) -> FeatureStore:
    """Compute the shards that `folder` lacks, so that an interrupted pass loses little.

    Every rank must call this.

    Args:
        total: The number of rows.
        items: What the rows are, such as 'images', for the log.
        setting: The config key that names `folder`, for the error when the disk is full.
        encoder_digest: A name that changes with anything that changes the features.
        shard_digest: A name that changes with the content of these rows.
        compute: Yields the features `(L, C)` of these rows, or None for one that cannot be read.
    """
    parts = [range(start, min(total, start + SHARD_SIZE)) for start in range(0, total, SHARD_SIZE)]
    plan: list[Any] = [None, None]
    if runner.rank == 0:
        shards = folder / encoder_digest()
        store = FeatureStore([shards / f'{shard_digest(part)}.npy' for part in parts])
        remove_partials(shards, idle_seconds=3600)
        plan = [store, [shard for shard in range(len(parts)) if not store.has(shard)]]
    broadcast_object_list(plan)
    store, missing = plan
    runner.logger.info(
        f'Features of {total} {items}: {len(missing)} shard(s) to compute in {folder}.'
    )
    own = missing[runner.rank :: runner.world_size]
    rows = [*chain.from_iterable(parts[shard] for shard in own)]
    features = compute(rows)
    with progress_bar(f'Features of {items}', len(rows), runner.rank == 0 and bool(rows)) as bar:
        for turn in range(math.ceil(len(missing) / runner.world_size)):
            exit_if_preempted(runner)
            for shard in own[turn : turn + 1]:
                computed = []
                for row in islice(features, len(parts[shard])):
                    computed.append(row)
                    bar.update()
                try:
                    store.write(shard, computed)
                except OSError as error:
                    raise InputError(
                        f'Features cannot be cached in {folder} ({error}). Make room, or set '
                        f'{setting} to another folder or None.'
                    ) from error
    barrier()
    return store
