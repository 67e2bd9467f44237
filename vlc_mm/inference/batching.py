"""Feeds queries to a model in batches, while threads decode the next ones."""

import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from mmpretrain.structures import DataSample
from torch import Tensor
from tqdm import tqdm

from vlc_mm.errors import InputError, UnreadableImageError
from vlc_mm.inference.model import InferenceModel
from vlc_mm.inference.queries import ImageInput, Query, name_of, read_photo


@dataclass(frozen=True)
class PreprocessedQuery:
    """A query at its `place` in the request, with its sized images and the first's own size."""

    place: int
    query: Query
    pixels: tuple[Tensor, ...]
    size: tuple[int, ...]


Sized = tuple[Tensor, tuple[int, ...]]


def _progress_bar(total: int, label: str, shown: bool) -> tqdm:
    """A bar on a terminal. In a log file, a line now and then."""
    style: dict = dict(leave=False, unit='')
    if not sys.stderr.isatty():
        line = '{desc}: {n} of {total}, {remaining} left\n'
        style = dict(bar_format=line, delay=5, mininterval=15, maxinterval=float('inf'))
    return tqdm(total=total, desc=label, disable=not shown or total < 2, **style)


def _refusal(error: UnreadableImageError, query: Query) -> UnreadableImageError:
    remedy = 'Check the path' if error.reason == 'does not exist' else 'Give a whole photo'
    where = f'{query.where}: ' * bool(query.where)
    refusal = UnreadableImageError(f'{where}The image {error.path} {error.reason}. {remedy}.')
    refusal.path, refusal.reason = error.path, error.reason
    return refusal


def read_one(photo: ImageInput) -> Any:
    try:
        return read_photo(photo)
    except UnreadableImageError as error:
        raise _refusal(error, Query((photo,))) from error


class InferenceBatcher:
    """An unreadable image is named and left out, unless no other can be read."""

    def __init__(
        self, inference_model: InferenceModel, batch_size: int | None = None, progress: bool = False
    ):
        on_cpu = inference_model.model.data_preprocessor.device.type == 'cpu'
        self.batch_size = (8 if on_cpu else 32) if batch_size is None else batch_size
        if self.batch_size < 1:
            raise InputError(f'The batch size is {batch_size}. Give 1 or more.')
        self.inference_model, self.progress = inference_model, progress
        self._threads = 1 if on_cpu else min(8, os.cpu_count() or 1)

    def _sized(self, photo: ImageInput) -> Sized:
        bgr = read_photo(photo)
        return self.inference_model.resize(bgr), bgr.shape[:2]

    def _started(
        self, queries: Sequence[Query], pool: ThreadPoolExecutor, read: Callable[[Any], Sized]
    ) -> Iterator[list[Future]]:
        ahead: deque[list[Future]] = deque()
        last: dict[Any, Future] = {}  # Neighbours often ask about one image.
        for query in queries:
            keys = [photo if isinstance(photo, str) else id(photo) for photo in query.images]
            last = {
                key: last.get(key) or pool.submit(read, photo)
                for key, photo in dict(zip(keys, query.images, strict=True)).items()
            }
            ahead.append([last[key] for key in keys])
            if len(ahead) > 2 * self.batch_size:
                yield ahead.popleft()
        yield from ahead

    def batches(
        self,
        queries: Sequence[Query],
        label: str,
        read: Callable[[Any], Sized] | None = None,
        needs_one: bool = True,
    ) -> Iterator[list[PreprocessedQuery]]:
        """`read` stands in for decoding and sizing. Without `needs_one`, all may be unreadable."""
        batch, failed, named = [], [], set()
        with (
            ThreadPoolExecutor(self._threads) as pool,
            _progress_bar(len(queries), label, self.progress) as bar,
        ):
            started = self._started(queries, pool, read or self._sized)
            for place, (query, futures) in enumerate(zip(queries, started, strict=True)):
                try:
                    pixels, sizes = zip(*(future.result() for future in futures), strict=True)
                    batch.append(PreprocessedQuery(place, query, pixels, sizes[0]))
                except UnreadableImageError as error:
                    if needs_one and len(queries) == 1:
                        raise _refusal(error, query) from error
                    failed.append(error.path)
                    if error.path not in named:
                        named.add(error.path)
                        warnings.warn(f'{_refusal(error, query)} It is left out.', stacklevel=1)
                if batch and (len(batch) == self.batch_size or place == len(queries) - 1):
                    yield batch
                    bar.update(place + 1 - bar.n)
                    batch = []
        if needs_one and failed and len(failed) == len(queries):
            raise InputError(
                f'No image can be read, from {failed[0]} on. Check the paths; those in a manifest '
                'are relative to its folder, or to the image root.'
            )

    def inputs(self, batch: Sequence[PreprocessedQuery]) -> dict:
        """What the model's `test_step` or data preprocessor takes."""
        samples, field = [], getattr(self.inference_model.model, 'text_field', 'text')
        for item in batch:
            path = name_of(item.query.images[0])
            facts = dict(
                sample_idx=item.place, ori_shape=item.size, img_path=path, defers_mask=True
            )
            samples.append(DataSample(metainfo=facts, **{field: item.query.text}))
        sides = [*map(list, zip(*(item.pixels for item in batch), strict=True))]
        return {'inputs': sides if len(sides) > 1 else sides[0], 'data_samples': samples}


def require_finite(scores: Tensor, inference_model: InferenceModel) -> None:
    if not torch.isfinite(scores).all():
        raise InputError(
            f'{inference_model.source} predicts NaN. Check that its training converged.'
        )
