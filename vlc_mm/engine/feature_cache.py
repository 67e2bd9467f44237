"""Computes a frozen encoder's features once, dividing the work among the ranks, and saves them.

`StemCacheHook` and the captioner's hook both fill their caches with these functions.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import broadcast_object_list
from mmengine.runner import Runner
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vlc_mm.datasets.feature_store import SHARD_SIZE, FeatureStore
from vlc_mm.engine.preemption import exit_if_preempted, make_signal_proof
from vlc_mm.engine.progress import make_progress_bar
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError, UnreadableImageError
from vlc_mm.files import remove_partials
from vlc_mm.heartbeat import beat, keep_in_touch


class _ImageDataset(Dataset):
    """Gives a row's image, or the error message if the image cannot be read."""

    def __init__(self, load_image: Callable[[int], Tensor]) -> None:
        self.load_image = load_image

    def __getitem__(self, index: int) -> Tensor | str:
        try:
            return self.load_image(index)
        except UnreadableImageError as error:
            return str(error)


def encode_images(
    runner: Runner,
    rows: Sequence[int],
    load_image: Callable[[int], Tensor],
    encode: Callable[[Tensor], Iterable],
    batch_size: int,
) -> Iterator[Any]:
    """Yield each row's result, or None with a warning where its image cannot be read.

    Args:
        runner: The run, whose training loader sets the number of workers.
        rows: The indices of the images to encode.
        load_image: Returns a row's image. It runs in loader workers, so it must be picklable.
        encode: Returns a result for each image of a stacked batch. It runs without gradients, in
            the training precision.
        batch_size: How many images to encode at once.
    """
    workers = runner.train_dataloader.num_workers
    options = dict(num_workers=workers, worker_init_fn=make_signal_proof(None), collate_fn=list)
    for batch in DataLoader(_ImageDataset(load_image), batch_size, sampler=rows, **options):
        beat()
        results: Iterator = iter(())
        if readable := [item for item in batch if isinstance(item, Tensor)]:
            if len({image.shape for image in readable}) > 1:
                raise InputError('The images differ in size. Give the pipeline a StretchImage.')
            with torch.no_grad(), runner.optim_wrapper.optim_context(unwrap_model(runner.model)):
                results = iter(encode(torch.stack(readable)))
        for item in batch:
            if isinstance(item, str):
                runner.logger.warning(item)
            yield None if isinstance(item, str) else next(results)


def _list_missing_shards(store: FeatureStore, count: int) -> list[int]:
    missing = []
    for index in range(count):
        if not store.has_shard(index):
            missing.append(index)
        beat()
    return missing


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
        runner: The run.
        folder: The cache's root, on a disk that all ranks share.
        total: The number of rows.
        items: What the rows are, such as 'images', for the log.
        setting: The config key that names `folder`, for the error when the disk is full.
        encoder_digest: Returns a hash of everything about the encoder that affects the features.
        shard_digest: Returns a hash of the content of the given rows.
        compute: Yields the features `(L, C)` of the given rows, or None for an unreadable row.

    Returns:
        The store, with all its shards written.
    """
    shards = [range(start, min(total, start + SHARD_SIZE)) for start in range(0, total, SHARD_SIZE)]
    plan: list[Any] = [None, None]
    with keep_in_touch():
        if runner.rank == 0:
            encoder_folder = folder / encoder_digest()
            store = FeatureStore([encoder_folder / f'{shard_digest(rows)}.npy' for rows in shards])
            remove_partials(encoder_folder, idle_seconds=3600)
            plan = [store, _list_missing_shards(store, len(shards))]
    broadcast_object_list(plan)
    store, missing = plan
    progress = f'{len(missing)} shard(s) to compute in {folder}'
    runner.logger.info(f'Features of {total} {items}: {progress}.')
    local_shards = missing[runner.rank :: runner.world_size]
    rows = [row for index in local_shards for row in shards[index]]
    features = compute(rows)
    show_bar = runner.rank == 0 and bool(rows)

    def write_shard(index: int) -> None:
        computed = []
        for row in islice(features, len(shards[index])):
            computed.append(row)
            bar.update()
        try:
            store.write(index, computed)
        except OSError as error:
            raise InputError(
                f'Features cannot be cached in {folder} ({error}). Make room, or set {setting} to '
                'another folder or None.'
            ) from error

    with make_progress_bar(f'Features of {items}', len(rows), show_bar) as bar:
        # All ranks take the same number of turns, because checking for a signal is a collective.
        for turn in range(math.ceil(len(missing) / runner.world_size)):
            exit_if_preempted(runner)
            with keep_in_touch():
                for index in local_shards[turn : turn + 1]:
                    write_shard(index)
    return store
