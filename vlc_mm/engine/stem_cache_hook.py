"""Caches the outputs of a backbone's frozen stems on disk, before the first update.

A stem is the part of a backbone that encodes an image or a text alone, before the two are fused.
If it is frozen, its output for a sample never changes, so training can read it from the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlc_mm.datasets.cached_pipeline import CachedPipeline, find_uncacheable_transform
from vlc_mm.datasets.feature_store import FORMAT_VERSION, FeatureStore
from vlc_mm.engine.digests import compute_digest, compute_images_digest
from vlc_mm.engine.feature_cache import encode_images, fill_feature_store
from vlc_mm.engine.wrappers import iter_leaf_datasets, unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.models import VLCTask
from vlc_mm.text.directions import can_mirror, swap_left_right

_SETTING = 'default_hooks.stem_cache.folder'
_TextLocations = dict[tuple[int, ...], tuple[FeatureStore, int]]  # Token ids -> (store, row).
_PhotoLocations = dict[str, tuple[FeatureStore, int]]  # Path -> (store, row).


def _load_row(pipeline: CachedPipeline, records: Sequence[dict], flipped: bool, row: int) -> Tensor:
    """Return a row's image `(3, H, W)`, after checking that it has the backbone's size."""
    pixels = pipeline.load_pixels(records[row], flipped)
    if pixels.shape[1:] != pipeline.image_size:
        raise InputError(
            f'The pipeline gives {records[row]["img_path"]} a size of {[*pixels.shape[1:]]}, and '
            f'model.backbone.img_size is {[*pipeline.image_size]}. --cfg-options image_size=SIZE '
            'sets both.'
        )
    return pixels


def _strip_padding(ids: Tensor, mask: Tensor) -> list[tuple[int, ...]]:
    lengths = mask.sum(dim=1).tolist()
    return [tuple(row[:length]) for row, length in zip(ids.tolist(), lengths, strict=True)]


def _read_cached_texts(locations: _TextLocations, ids: Tensor, mask: Tensor) -> Tensor | None:
    """Look up a batch's hidden states `(B, T, C)` by token ids. Return None if any is missing."""
    states = []
    for text in _strip_padding(ids, mask):
        if text not in locations:
            return None
        store, row = locations[text]
        states.append(store.read(row, 'A text')[: len(text)])
    return pad_sequence(states, batch_first=True)


@HOOKS.register_module()
class StemCacheHook(Hook):
    """Computes the output of frozen stems once, before training, and caches it on disk in fp16.

    A stem is the part of a backbone that encodes an image or a text alone, before fusion. The cache
    covers the training and validation images and their horizontal flips. With SigLIP it also covers
    the texts. Each image, and each flip, takes about 600 kB with SigLIP-Base at 224 pixels, and
    150 kB with MAE-Base at 160 pixels.

    Images are cached only if the pipeline just loads them, resizes them and applies `FlipWithText`.
    With any other transform, the hook logs a warning, and the image stem runs on every batch.

    Features are stored in shards of 256. A shard is recomputed when the stem's weights, the
    resizing or its images change. An image is identified by its name and file size. An interrupted
    run keeps its finished shards.

    Args:
        folder: The cache folder, either absolute or relative to the work directory. None disables
            the cache. All nodes must have access to it. Several runs can share one folder, and you
            can delete it when no run is using it.
    """

    priority = 'VERY_HIGH'

    def __init__(self, folder: str | None = 'stem_features') -> None:
        self.folder = folder

    def before_train(self, runner: Runner) -> None:
        """Compute what the cache lacks, and make the data sets and the model read from it."""
        model = unwrap_model(runner.model)
        if self.folder is None:
            return
        if not isinstance(model, VLCTask) or model.backbone.frozen_image_stem() is None:
            runner.logger.warning('No features are cached, because the stems are not frozen.')
            return
        self._runner = runner
        self._model = model.eval()
        self._texts: _TextLocations = {}
        self._batch_size = 64 if torch.device(model.data_preprocessor.device).type == 'cuda' else 8
        folder = Path(runner.work_dir, Path(self.folder).expanduser()).resolve()
        self._fill = partial(fill_feature_store, runner, folder, setting=_SETTING)
        loaders = {'loss': runner.train_dataloader}
        if runner.val_loop is not None:
            loaders['predict'] = runner.val_dataloader
        for mode, loader in loaders.items():
            self._photos: dict[str, _PhotoLocations] = {}  # By all that affects the features.
            for dataset in iter_leaf_datasets(loader.dataset):
                self._cache_dataset(dataset, mode)
        if self._texts:
            model.cached_text_states = partial(_read_cached_texts, self._texts)

    def _cache_dataset(self, dataset: Any, mode: str) -> None:
        """Cache one data set, which the model will run in `mode` ('loss' or 'predict')."""
        backbone = self._model.backbone
        transforms = dataset.pipeline.transforms
        records = [dataset.get_data_info(index) for index in range(len(dataset))]
        size = (backbone.grid[0] * backbone.patch_size, backbone.grid[1] * backbone.patch_size)
        pipeline = CachedPipeline(transforms, size, backbone.grid)
        flippable = [r for r in records if pipeline.flip and can_mirror(r['text'])]
        if backbone.frozen_text_stem() is not None:
            field = self._model.text_field
            texts = [record[field] for record in records if field in record]
            self._cache_texts(texts + [swap_left_right(record['text']) for record in flippable])
        obstacle = find_uncacheable_transform(transforms)
        if self._model.needs_pixels(mode) or backbone.takes_padding:
            obstacle = f'this {type(self._model).__name__}'
        if obstacle:
            self._runner.logger.warning(
                f'The photos of {dataset.ann_file} are not cached, because {obstacle} needs their '
                'pixels. The image stem runs on every batch, which is many times slower.'
            )
            return
        self._cache_photos(pipeline, records, flipped=False)
        if flippable:
            self._cache_photos(pipeline, flippable, flipped=True)
        dataset.pipeline = pipeline

    def _cache_photos(self, pipeline: CachedPipeline, records: list[dict], flipped: bool) -> None:
        backbone = self._model.backbone
        preprocessor = self._model.data_preprocessor
        # The cache is named by everything that affects the features.
        steps = [step for step in pipeline.steps[:-1] if step is not pipeline.flip]
        sizing = [(type(step).__name__, vars(step)) for step in steps]
        colours = (preprocessor.mean.tolist(), preprocessor.std.tolist(), preprocessor.to_rgb)
        settings = (FORMAT_VERSION, backbone.stem_settings(), sizing, flipped, *colours)
        # Data sets of the same photos, such as expressions and categories, share their features.
        locations = self._photos.setdefault(repr(settings), {})
        pipeline.add(flipped, locations)
        by_path = {r['img_path']: r for r in records if r['img_path'] not in locations}
        if not (photos := list(by_path.values())):
            return
        load_image = partial(_load_row, pipeline, photos, flipped)
        store = self._fill(
            len(photos),
            items='flipped images' if flipped else 'images',
            encoder_digest=lambda: compute_digest(*settings, model=backbone.frozen_image_stem()),
            shard_digest=lambda rows: compute_images_digest([photos[row] for row in rows]),
            compute=partial(self._run_image_stem, load_image),
        )
        locations.update({path: (store, row) for row, path in enumerate(by_path)})

    def _cache_texts(self, texts: list[str]) -> None:
        backbone = self._model.backbone
        distinct: dict[tuple[int, ...], None] = {}  # An ordered set.
        for start in range(0, len(texts), 4096):
            tokens = self._model.tokenizer(texts[start : start + 4096], backbone.max_text_length)
            distinct.update(dict.fromkeys(_strip_padding(tokens.ids, tokens.mask)))
        ids = sorted(distinct, key=len)  # A shard is padded to its longest text.
        settings = (FORMAT_VERSION, backbone.stem_settings())
        store = self._fill(
            len(ids),
            items='texts',
            encoder_digest=lambda: compute_digest(*settings, model=backbone.frozen_text_stem()),
            shard_digest=lambda rows: compute_digest([ids[row] for row in rows]),
            compute=partial(self._run_text_stem, ids),
        )
        self._texts.update({text: (store, row) for row, text in enumerate(ids)})

    def _run_image_stem(self, load_image: Callable, rows: Sequence[int]) -> Iterator:
        """Yield each row's hidden states `(L, C)`, or None if its image cannot be read."""

        def encode(batch: Tensor) -> Tensor:
            images = self._model.data_preprocessor({'inputs': batch})['images']
            return self._model.backbone.image_stem(images).states.cpu()

        return encode_images(self._runner, rows, load_image, encode, self._batch_size)

    def _run_text_stem(self, texts: Sequence[tuple], rows: Sequence[int]) -> Iterator[Tensor]:
        """Yield each row's unpadded hidden states `(T, C)`. `texts` holds tuples of token ids."""
        for start in range(0, len(rows), self._batch_size):
            ids = [torch.tensor(texts[row]) for row in rows[start : start + self._batch_size]]
            mask = pad_sequence([torch.ones_like(text) for text in ids], batch_first=True).bool()
            inputs = self._model.text_inputs(pad_sequence(ids, batch_first=True), mask)
            with torch.no_grad(), self._runner.optim_wrapper.optim_context(self._model):
                states = self._model.backbone.text_stem(*inputs).states.cpu()
            yield from (padded[: len(text)] for padded, text in zip(states, ids, strict=True))
