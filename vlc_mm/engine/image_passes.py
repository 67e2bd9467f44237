"""Passes of a fixed captioner over all its images, shared among the ranks."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object
from mmengine.runner import Runner
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vlc_mm.datasets.feature_store import FORMAT_VERSION, FeatureStore
from vlc_mm.engine.digests import digest_of, digest_of_images
from vlc_mm.engine.feature_cache import fill_feature_store
from vlc_mm.engine.preemption import heed_signals, surviving_signals
from vlc_mm.engine.wrappers import unwrapped
from vlc_mm.errors import InputError, UnreadableImageError

_AT_ONCE = 32


class _Images(Dataset):
    def __init__(self, data: Any, unlabelled: bool) -> None:
        self.data, self.unlabelled = data, unlabelled

    def __getitem__(self, index: int) -> Tensor | None:
        try:
            return self.data.seen(index, self.unlabelled)
        except UnreadableImageError:
            return None


def _seen(runner: Runner, rows: Sequence[int], unlabelled: bool) -> Iterator[Any]:
    """Each image's features and embedding on the host, or None where it cannot be read."""
    model, loader = unwrapped(runner.model), runner.train_dataloader
    options = dict(num_workers=loader.num_workers, worker_init_fn=surviving_signals(None))
    images = _Images(loader.dataset, unlabelled)
    for batch in DataLoader(images, _AT_ONCE, sampler=rows, collate_fn=list, **options):
        found: Iterator = iter(())
        if readable := [each for each in batch if each is not None]:
            if len({each.shape for each in readable}) > 1:
                raise InputError(
                    "A batch's images differ in size. Give the pipeline a StretchImage."
                )
            key = 'features' if unlabelled in loader.dataset.stores else 'inputs'
            inputs = model.data_preprocessor({key: torch.stack(readable), 'data_samples': None})
            with torch.no_grad(), runner.optim_wrapper.optim_context(model):
                seen = model.see(inputs['images'], inputs.get('features'))
            found = zip(*(part.float().cpu() for part in seen), strict=True)
        yield from (None if each is None else next(found) for each in batch)


def cache_features(runner: Runner, folder: Path, unlabelled: bool) -> FeatureStore:
    """The image encoder's features of the labelled or the unlabelled images."""
    model, data = unwrapped(runner.model), runner.train_dataloader.dataset
    pipeline = runner.cfg.train_dataloader.dataset.get('pipeline')
    settings = pipeline, model.arguments['image_encoder'] or model.arguments['retriever']
    return fill_feature_store(
        runner,
        folder,
        data.count(unlabelled),
        items='images',
        setting='default_hooks.captioning.feature_cache',
        encoder_digest=lambda: digest_of(FORMAT_VERSION, *settings, model=model.seeing_part),
        shard_digest=lambda rows: digest_of_images([data.record(row, unlabelled) for row in rows]),
        compute=lambda rows: (each and each[0] for each in _seen(runner, rows, unlabelled)),
    )


def embed_unlabelled(runner: Runner) -> tuple[np.ndarray, Tensor]:
    """The rows of the readable unlabelled images, and their embeddings on the device."""
    total, ranks = runner.train_dataloader.dataset.count(True), runner.world_size
    seen = _seen(runner, range(runner.rank, total, ranks), unlabelled=True)
    rows: list[int] = []
    pool = torch.empty(0)
    # A round at a time, so that the embeddings are never held twice.
    for start in range(0, total, _AT_ONCE * ranks):
        heed_signals(runner)
        parts = all_gather_object([each and each[1].numpy() for each in islice(seen, _AT_ONCE)])
        for offset in range(sum(map(len, parts))):
            if (embedding := parts[offset % ranks][offset // ranks]) is not None:
                pool = pool if rows else torch.empty(total, len(embedding))
                pool[len(rows)] = torch.from_numpy(embedding)
                rows.append(start + offset)
    return np.array(rows), pool[: len(rows)].to(unwrapped(runner.model).data_preprocessor.device)
