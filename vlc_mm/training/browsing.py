"""Runs a config's pipeline on a few samples and draws them, for `vlc-mm browse`."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any
from unittest import mock

import numpy as np
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed
from mmpretrain.registry import DATASETS
from PIL import Image

from vlc_mm.datasets.nlvr import NLVRDataset
from vlc_mm.datasets.photo_sets import PhotoSet
from vlc_mm.datasets.retrieval import RetrievalDataset
from vlc_mm.engine.wrappers import iter_leaf_datasets
from vlc_mm.errors import InputError, UnreadableImageError
from vlc_mm.files import check_output
from vlc_mm.training.configs import DATALOADER_KEYS
from vlc_mm.training.settings import check_settings
from vlc_mm.training.splits import apply_split_settings
from vlc_mm.training.start_checks import StartChecksHook
from vlc_mm.visualization.samples import draw_samples

_MAX_UNREADABLE = 100
# Following the links of more photos would take too long, so theirs are compared by path alone.
_MAX_RESOLVED_PHOTOS = 100_000


class SampleBrowser:
    """Draws the samples of one of a config's data sets. It builds no model.

    Args:
        config: A config from `load_config`. It is not changed.
        stage: 'train', 'val' or 'test'. The default is the first that the config has.
    """

    def __init__(self, config: Config, stage: str | None = None) -> None:
        stages = [key.partition('_')[0] for key in DATALOADER_KEYS if config.get(key)]
        self.config, self.stage = deepcopy(config), stage or next(iter(stages), 'train')
        self.loader_key = f'{self.stage}_dataloader'
        if self.stage not in stages:
            raise InputError(
                f'{config.filename} has no {self.loader_key}. Add one, or give another --split.'
            )
        check_settings(self.config)
        apply_split_settings(self.config)
        init_default_scope(config.get('default_scope') or 'mmpretrain')
        self.dataset = self._build_dataset(self.loader_key)

    def _build_dataset(self, loader_key: str) -> Any:
        with StartChecksHook().explain_setup_errors(self.config.filename):
            return DATASETS.build(self.config[loader_key]['dataset'])

    def _build_all_datasets(self) -> list[Any]:
        """Return the data sets of all the config's loaders, less any that cannot be read."""
        built, logger = [self.dataset], MMLogger.get_current_instance()
        for key in filter(self.config.get, DATALOADER_KEYS):
            if key != self.loader_key:
                with suppress(InputError), mock.patch.object(logger, 'disabled', True):
                    built.append(self._build_dataset(key))
        return [leaf for dataset in built for leaf in iter_leaf_datasets(dataset)]

    def refuse_replacing(self, out: str) -> None:
        """Raise an `InputError` if the picture `out` is a photo of any of the config's data."""

        def iter_photos() -> Iterator[str]:
            target = PhotoSet.from_paths([os.path.expanduser(out)])
            for photos in map(PhotoSet.from_dataset, self._build_all_datasets()):
                if len(photos) <= _MAX_RESOLVED_PHOTOS:
                    yield from map(photos.get_path, range(len(photos)))
                elif photos.contains(target).any():
                    yield out

        check_output(out, iter_photos())

    def _load_sample(self, index: int) -> dict:
        packed = self.dataset[index]
        if not (isinstance(packed, dict) and {'inputs', 'data_samples'} <= packed.keys()):
            raise InputError(
                f'The pipeline of {self.loader_key} does not pack its samples. End it with '
                'PackInputs or the like.'
            )
        if isinstance(self.dataset, RetrievalDataset):  # Its loop asks for the captions itself.
            packed['data_samples'].pop('text', None)
            packed['data_samples'].gt_caption = self.dataset.get_texts(index)
        return packed

    def draw(self, count: int, seed: int) -> Image.Image:
        """Draw a sheet of up to `count` random samples. `seed` also decides their augmentation."""
        total = len(self.dataset)
        order = np.random.default_rng(seed).permutation(total)[: count + _MAX_UNREADABLE]
        set_random_seed(seed)
        samples = []
        for index in order.tolist():
            try:
                samples.append(self._load_sample(index))
            except UnreadableImageError as error:  # Training would skip it too.
                warnings.warn(str(error), stacklevel=1)
            if len(samples) == count:
                break
        if not samples:
            raise InputError(f'No {self.stage} sample can be read. vlc-mm check-data says why.')
        classes = getattr(self.dataset, 'metainfo', {}).get('classes') or ()
        if isinstance(self.dataset, NLVRDataset):
            classes = ('false', 'true')
        return draw_samples(samples, f'{len(samples)} of {total:,} {self.stage} samples', classes)
