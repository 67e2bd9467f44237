"""Group queries into batches, while threads decode and resize the images of the next ones."""

import os
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor
from tqdm import tqdm

from vlc_mm.errors import InputError, UnreadableImageError, require_at_least
from vlc_mm.inference.model import InferenceModel
from vlc_mm.inference.queries import ImageInput, PreprocessedQuery, Query, get_image_key, load_photo

# Gives an image's resized pixels, and its original (height, width).
ImageLoader = Callable[[Any], tuple[Tensor, tuple[int, ...]]]


def _make_progress_bar(label: str, total: int, shown: bool) -> tqdm:
    """Create a bar for a terminal. In a log file, only a long job writes a line now and then."""
    style: dict = dict(leave=False, unit='')
    if not sys.stderr.isatty():
        line = '{desc}: {n} of {total}, {remaining} left\n'
        style = dict(bar_format=line, delay=5, mininterval=15, maxinterval=float('inf'))
    return tqdm(total=total, desc=label, disable=not shown or total < 2, **style)


class InferenceBatcher:
    """The data loader of inference: it turns queries into batches for one model.

    Args:
        inference_model: The model that the images are resized for.
        batch_size: Default: 8 on a CPU and 32 on a GPU.
        progress: Show a progress bar during a long job.
    """

    def __init__(
        self, inference_model: InferenceModel, batch_size: int | None = None, progress: bool = False
    ):
        on_cpu = inference_model.device.type == 'cpu'
        self.batch_size = (8 if on_cpu else 32) if batch_size is None else batch_size
        require_at_least('The batch size', self.batch_size, 1)
        self.inference_model = inference_model
        self.progress = progress
        self._threads = 1 if on_cpu else min(8, os.cpu_count() or 1)

    def _load(self, image: ImageInput) -> tuple[Tensor, tuple[int, ...]]:
        bgr, size = load_photo(image)
        return self.inference_model.resize(bgr), size

    def _prefetch(
        self, queries: Sequence[Query], pool: ThreadPoolExecutor, load: ImageLoader
    ) -> Iterator[list[Future]]:
        """Yield the futures of each query's images, keeping two batches' worth submitted ahead."""
        pending: deque[list[Future]] = deque()
        futures: dict[Any, Future] = {}
        for query in queries:
            keys = [get_image_key(image) for image in query.images]
            images = dict(zip(keys, query.images, strict=True))
            # Consecutive queries often share an image, which is then loaded only once.
            futures = {key: futures.get(key) or pool.submit(load, images[key]) for key in images}
            pending.append([futures[key] for key in keys])
            if len(pending) > 2 * self.batch_size:
                yield pending.popleft()
        yield from pending

    def batches(
        self,
        queries: Sequence[Query],
        label: str,
        load: ImageLoader | None = None,
        allow_empty: bool = False,
    ) -> Iterator[list[PreprocessedQuery]]:
        """Yield the queries in order, in batches. One with an unreadable image is left out.

        Each unreadable image is named in one warning.

        Args:
            queries: The queries.
            label: The progress bar's label.
            load: Replaces decoding and resizing, for example to read from a search index.
            allow_empty: Do not raise `InputError` if every query has an unreadable image.
        """
        batch, failures = [], Counter[str]()
        bar = _make_progress_bar(label, len(queries), self.progress)
        with bar, ThreadPoolExecutor(self._threads) as pool:
            for index, futures in enumerate(self._prefetch(queries, pool, load or self._load)):
                try:
                    pixels, sizes = zip(*(future.result() for future in futures), strict=True)
                    batch.append(PreprocessedQuery(index, queries[index], pixels, sizes[0]))
                except UnreadableImageError as error:
                    message = queries[index].locate(str(error))
                    if len(queries) == 1 and not allow_empty:
                        raise UnreadableImageError(message) from error
                    if error.path not in failures:
                        warnings.warn(f'{message} It is left out.', stacklevel=1)
                    failures[error.path] += 1
                if batch and (len(batch) == self.batch_size or index == len(queries) - 1):
                    yield batch
                    bar.update(index + 1 - bar.n)
                    batch = []
        if failures and failures.total() == len(queries) and not allow_empty:
            raise InputError(
                f'No image can be read; the first is {next(iter(failures))}. Check the paths. '
                'Those in a manifest are relative to its folder, or to the image root.'
            )
