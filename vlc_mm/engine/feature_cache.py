"""Computes a frozen encoder's features once, shared among the ranks, and keeps them on disk."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mmengine.dist import barrier, broadcast_object_list
from mmengine.runner import Runner
from torch import Tensor

from vlc_mm.datasets.feature_store import SHARD_SIZE, FeatureStore
from vlc_mm.engine.preemption import heed_signals
from vlc_mm.engine.progress import progress_bar
from vlc_mm.errors import InputError
from vlc_mm.files import remove_partials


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
            heed_signals(runner)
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
