"""Passes of a fixed captioner over all its images, shared among the ranks."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, broadcast_object_list
from mmengine.runner import Runner
from torch import Tensor

from vlc_mm.datasets.feature_store import FORMAT_VERSION, FeatureStore
from vlc_mm.engine.digests import digest_of, digest_of_images
from vlc_mm.engine.feature_cache import encode_images, fill_feature_store
from vlc_mm.engine.preemption import exit_if_preempted
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError

_AT_ONCE = 32


def _seen(runner: Runner, rows: Sequence[int], unlabelled: bool) -> Iterator[Any]:
    """Each image's features and embedding on the host, or None where it cannot be read."""
    model, data = unwrap_model(runner.model), runner.train_dataloader.dataset
    key = 'features' if unlabelled in data.stores else 'inputs'

    def encode(batch: Tensor) -> Iterator[tuple[Tensor, ...]]:
        inputs = model.data_preprocessor({key: batch, 'data_samples': None})
        outputs = model.see(inputs['images'], inputs.get('features'))
        return zip(*(part.float().cpu() for part in outputs), strict=True)

    return encode_images(runner, rows, partial(data.seen, unlabelled=unlabelled), encode, _AT_ONCE)


def cache_features(runner: Runner, folder: Path, unlabelled: bool) -> FeatureStore:
    """The image encoder's features of the labelled or the unlabelled images."""
    model, data = unwrap_model(runner.model), runner.train_dataloader.dataset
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


def sample_features(runner: Runner, count: int) -> Tensor:
    """The features `(B, P, C)` of about `count` evenly spread labelled images, on every rank."""
    total = runner.train_dataloader.dataset.count(False)
    rows = range(0, total, math.ceil(total / count))
    sample: list[Any] = [None]
    if runner.rank == 0:
        sample = [[each[0] for each in _seen(runner, rows, unlabelled=False) if each]]
    broadcast_object_list(sample)
    if not sample[0]:
        raise InputError(f'None of {len(rows)} training images can be read. Run vlc-mm check-data.')
    return torch.stack(sample[0])


def embed_unlabelled(runner: Runner) -> tuple[np.ndarray, Tensor]:
    """The rows of the readable unlabelled images, and their embeddings on the device."""
    total, ranks = runner.train_dataloader.dataset.count(True), runner.world_size
    seen = _seen(runner, range(runner.rank, total, ranks), unlabelled=True)
    rows: list[int] = []
    pool = torch.empty(0)
    # A round at a time, so that the embeddings are never held twice.
    for start in range(0, total, _AT_ONCE * ranks):
        exit_if_preempted(runner)
        parts = all_gather_object([each and each[1].numpy() for each in islice(seen, _AT_ONCE)])
        for offset in range(sum(map(len, parts))):
            if (embedding := parts[offset % ranks][offset // ranks]) is not None:
                pool = pool if rows else torch.empty(total, len(embedding))
                pool[len(rows)] = torch.from_numpy(embedding)
                rows.append(start + offset)
    return np.array(rows), pool[: len(rows)].to(unwrap_model(runner.model).data_preprocessor.device)
