"""Runs the frozen image encoder over the training images, for `CaptioningHook`.

Every rank must call the public functions here, because they communicate.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from mmengine.dist import all_gather_object, broadcast_object_list
from mmengine.runner import Runner
from torch import Tensor

from vlc_mm.datasets.feature_store import FORMAT_VERSION, FeatureStore
from vlc_mm.engine.digests import compute_digest, compute_images_digest
from vlc_mm.engine.feature_cache import encode_images, fill_feature_store
from vlc_mm.engine.preemption import exit_if_preempted
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.heartbeat import keep_in_touch

_BATCH_SIZE = 32


def _encode_rows(
    runner: Runner, rows: Sequence[int], unlabelled: bool, embed: bool = False
) -> Iterator[Tensor | None]:
    """Yield each image's features `(P, C)`, or with `embed` its embedding `(D,)`, on the CPU.

    An image that cannot be read yields None.
    """
    model, dataset = unwrap_model(runner.model), runner.train_dataloader.dataset
    key = 'features' if unlabelled in dataset.feature_stores else 'inputs'

    def encode(batch: Tensor) -> Tensor:
        inputs = model.data_preprocessor({key: batch, 'data_samples': None})
        features, embeddings = model.encode_images(inputs['images'], inputs.get('features'))
        return (embeddings if embed else features).float().cpu()

    load = partial(dataset.load_input, unlabelled=unlabelled)
    return encode_images(runner, rows, load, encode, _BATCH_SIZE)


def cache_features(runner: Runner, folder: Path, unlabelled: bool) -> FeatureStore:
    """Return a store of the labeled or the unlabeled images' features in `folder`.

    Only the shards that the folder lacks are computed.
    """
    model, dataset = unwrap_model(runner.model), runner.train_dataloader.dataset
    pipeline = runner.cfg.train_dataloader.dataset.get('pipeline')
    encoder = model.arguments['image_encoder'] or model.arguments['retriever']
    settings = FORMAT_VERSION, pipeline, encoder
    get_info = partial(dataset.get_info, unlabelled=unlabelled)
    return fill_feature_store(
        runner,
        folder,
        dataset.count_images(unlabelled),
        items='images',
        setting='default_hooks.captioning.feature_cache',
        encoder_digest=lambda: compute_digest(*settings, model=model.feature_extractor),
        shard_digest=lambda rows: compute_images_digest([get_info(row) for row in rows]),
        compute=lambda rows: _encode_rows(runner, rows, unlabelled),
    )


def sample_features(runner: Runner, count: int) -> Tensor:
    """Return the features `(B, P, C)` of up to `count` evenly spaced labeled images."""
    total = len(runner.train_dataloader.dataset)
    rows = range(0, total, math.ceil(total / count))
    message: list[list[Tensor]] = [[]]
    with keep_in_touch():
        if runner.rank == 0:
            message = [[f for f in _encode_rows(runner, rows, unlabelled=False) if f is not None]]
    broadcast_object_list(message)
    if not message[0]:
        raise InputError(f'None of {len(rows)} training images can be read. Run vlc-mm check-data.')
    return torch.stack(message[0])


def embed_unlabelled(runner: Runner) -> tuple[np.ndarray, Tensor]:
    """Embed the unlabeled images with the retriever.

    The ranks take turns at the images, and exchange one batch at a time, so that the embeddings
    are never in memory twice.

    Returns:
        The indices `(M,)` of the images that can be read, and their embeddings `(M, D)` on the
        model's device.
    """
    total = runner.train_dataloader.dataset.count_images(unlabelled=True)
    world_size = runner.world_size
    local = _encode_rows(runner, range(runner.rank, total, world_size), unlabelled=True, embed=True)
    rows: list[int] = []
    embeddings = torch.empty(0)
    for start in range(0, total, _BATCH_SIZE * world_size):
        exit_if_preempted(runner)
        batch = [None if row is None else row.numpy() for row in islice(local, _BATCH_SIZE)]
        batches = all_gather_object(batch)
        for offset in range(sum(map(len, batches))):
            if (vector := batches[offset % world_size][offset // world_size]) is not None:
                embeddings = embeddings if rows else torch.empty(total, len(vector))
                embeddings[len(rows)] = torch.from_numpy(vector)
                rows.append(start + offset)
    device = unwrap_model(runner.model).data_preprocessor.device
    return np.array(rows), embeddings[: len(rows)].to(device)
