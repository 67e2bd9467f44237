"""Spares a run the frozen stems: their features are computed once, before the first update."""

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

from vlc_mm.datasets.cached_pipeline import CachedPipeline, uncacheable_step
from vlc_mm.datasets.feature_store import FORMAT_VERSION, FeatureStore
from vlc_mm.engine.digests import digest_of, digest_of_images
from vlc_mm.engine.feature_cache import encode_images, fill_feature_store
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.models import VLCTask
from vlc_mm.text.directions import can_mirror, mirror

_SETTING = 'default_hooks.stem_cache.folder'
_BATCH_SIZE = {'cpu': 8, 'cuda': 64}


def _leaf_datasets(dataset: Any) -> Iterator[Any]:
    """The data sets inside MMEngine's wrappers, such as `ConcatDataset` and `RepeatDataset`."""
    if hasattr(dataset, 'pipeline'):
        yield dataset
    else:
        for inner in getattr(dataset, 'datasets', None) or [dataset.dataset]:
            yield from _leaf_datasets(inner)


def _batch_size(model: Any) -> int:
    return _BATCH_SIZE.get(torch.device(model.data_preprocessor.device).type, _BATCH_SIZE['cpu'])


def _pixels(pipeline: CachedPipeline, records: Sequence[dict], flipped: bool, row: int) -> Tensor:
    pixels = pipeline.pixels(records[row], flipped)
    if pixels.shape[1:] != pipeline.image_size:
        raise InputError(
            f'The pipeline gives {records[row]["img_path"]} a size of {[*pixels.shape[1:]]}, and '
            f'model.backbone.img_size is {[*pipeline.image_size]}. --cfg-options image_size=SIZE '
            'sets both.'
        )
    return pixels


def _image_features(
    runner: Runner, read: Callable[[int], Tensor], rows: Sequence[int]
) -> Iterator[Tensor | None]:
    model = unwrap_model(runner.model)

    def encode(batch: Tensor) -> Tensor:
        images = model.data_preprocessor({'inputs': batch})['images']
        return model.backbone.image_stem(images).states.cpu()

    return encode_images(runner, rows, read, encode, _batch_size(model))


def _text_features(runner: Runner, texts: Sequence[tuple], rows: Sequence[int]) -> Iterator[Tensor]:
    model = unwrap_model(runner.model)
    for start in range(0, len(rows), size := _batch_size(model)):
        ids = [torch.tensor(texts[row]) for row in rows[start : start + size]]
        mask = pad_sequence([torch.ones_like(each) for each in ids], batch_first=True).bool()
        inputs = model.text_inputs(pad_sequence(ids, batch_first=True), mask)
        with torch.no_grad(), runner.optim_wrapper.optim_context(model):
            states = model.backbone.text_stem(*inputs).states.cpu()
        yield from (own[: len(each)] for own, each in zip(states, ids, strict=True))


def _unpadded(ids: Tensor, mask: Tensor) -> list[tuple[int, ...]]:
    lengths = mask.sum(dim=1).tolist()
    return [tuple(row[:length]) for row, length in zip(ids.tolist(), lengths, strict=True)]


class _CachedTexts:
    """Gives the stored states `(B, T, C)` of a batch's texts, or None unless all are stored."""

    def __init__(self) -> None:
        self.places: dict[tuple[int, ...], tuple[FeatureStore, int]] = {}

    def __call__(self, ids: Tensor, mask: Tensor) -> Tensor | None:
        states = []
        for text in _unpadded(ids, mask):
            if text not in self.places:
                return None
            store, row = self.places[text]
            states.append(store.read(row, 'A text')[: len(text)])
        return pad_sequence(states, batch_first=True)


@HOOKS.register_module()
class StemCacheHook(Hook):
    """Keeps the features of frozen stems on disk, for the training and validation data.

    It applies where the pipeline only loads, flips and resizes, and says so where it does not.

    Args:
        folder: A folder that all nodes share, relative to the work folder, or None for no cache.
            Runs with the same stems and photos can share one.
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
        self._runner, self._model, self._texts = runner, model.eval(), _CachedTexts()
        folder = Path(runner.work_dir, Path(self.folder).expanduser()).resolve()
        self._fill = partial(fill_feature_store, runner, folder, setting=_SETTING)
        loaders = {'loss': runner.train_dataloader}
        if runner.val_loop is not None:
            loaders['predict'] = runner.val_dataloader
        for mode, loader in loaders.items():
            for dataset in _leaf_datasets(loader.dataset):
                self._cache(dataset, mode)
        if self._texts.places:
            model.cached_text_states = self._texts

    def _cache(self, dataset: Any, mode: str) -> None:
        backbone, steps = self._model.backbone, dataset.pipeline.transforms
        records = [*map(dataset.get_data_info, range(len(dataset)))]
        size = (backbone.grid[0] * backbone.patch_size, backbone.grid[1] * backbone.patch_size)
        pipeline, field = CachedPipeline(steps, size, backbone.grid), self._model.text_field
        flippable = [r for r in records if pipeline.flip and can_mirror(r['text'])]
        if backbone.frozen_text_stem() is not None:
            texts = [record[field] for record in records if field in record]
            self._cache_texts(texts + [mirror(record['text']) for record in flippable])
        obstacle = uncacheable_step(steps)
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
        backbone, pixels = self._model.backbone, self._model.data_preprocessor
        by_path = {record['img_path']: record for record in records}
        photos = [*by_path.values()]
        read = partial(_pixels, pipeline, photos, flipped)
        sizing = [
            (type(s).__name__, vars(s)) for s in pipeline.steps[:-1] if s is not pipeline.flip
        ]
        settings = (
            *(FORMAT_VERSION, backbone.stem_settings(), sizing, flipped),
            *(pixels.mean.tolist(), pixels.std.tolist(), pixels.to_rgb),
        )
        store = self._fill(
            len(by_path),
            items='flipped images' if flipped else 'images',
            encoder_digest=lambda: digest_of(*settings, model=backbone.frozen_image_stem()),
            shard_digest=lambda rows: digest_of_images([photos[row] for row in rows]),
            compute=partial(_image_features, self._runner, read),
        )
        pipeline.add(flipped, store, [*by_path])

    def _cache_texts(self, texts: list[str]) -> None:
        backbone, distinct = self._model.backbone, dict[tuple[int, ...], None]()
        for start in range(0, len(texts), 4096):
            tokens = self._model.tokenizer(texts[start : start + 4096], backbone.max_text_length)
            distinct.update(dict.fromkeys(_unpadded(tokens.ids, tokens.mask)))
        # A shard is padded to its longest text.
        ids, settings = sorted(distinct, key=len), (FORMAT_VERSION, backbone.stem_settings())
        store = self._fill(
            len(ids),
            items='texts',
            encoder_digest=lambda: digest_of(*settings, model=backbone.frozen_text_stem()),
            shard_digest=lambda rows: digest_of([ids[row] for row in rows]),
            compute=partial(_text_features, self._runner, ids),
        )
        self._texts.places.update({text: (store, row) for row, text in enumerate(ids)})
