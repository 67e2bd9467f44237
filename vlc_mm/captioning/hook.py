"""Prepares a stage of the captioner from its training data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from vlc_mm.captioning.captioner import with_end
from vlc_mm.captioning.dataset import CaptioningDataset
from vlc_mm.captioning.feature_extraction import cache_features, embed_unlabelled, sample_features
from vlc_mm.captioning.negatives import at_ranks, scaled_ranks
from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.vocabulary import Vocabulary, caption_words
from vlc_mm.engine.loop import UpdateTrainLoop
from vlc_mm.engine.preemption import exit_if_preempted
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError

_PARTNERS = 32
_IMAGES_AT_ONCE = 256


def _check_batches(runner: Runner, model: Any, images_a_sample: int) -> None:
    loop, pool = runner.train_loop, model.reward.pool_size
    if not isinstance(loop, UpdateTrainLoop):
        raise InputError("A captioner needs train_cfg.type='UpdateTrainLoop'. Set that.")
    images = loop.global_batch_size * images_a_sample
    if model.stage == 'reinforce' and (images % pool or pool % images_a_sample):
        raise InputError(
            f'An update has {images} images, {images_a_sample} a sample, which do not divide into '
            f'pools of {pool}. Change model.reward.pool_size or train_cfg.global_batch_size.'
        )
    if model.stage.startswith('retrieval'):
        at_once = loop.global_batch_size // loop.steps
        message = (
            f'A caption is compared with only the {at_once} image(s) that the ranks hold at once. '
            'Raise train_dataloader.batch_size, or use more ranks.'
        )
        if at_once < 2:
            raise InputError(message)
        if loop.steps > 1:
            runner.logger.warning(message)


@HOOKS.register_module()
class CaptioningHook(Hook):
    """Builds the vocabulary and CIDEr's frequencies, caches features, and mines negatives.

    Args:
        rare_count: Words seen this often or less are unknown.
        feature_cache: A folder that all nodes share, relative to the work folder, or None. It is
            used while the image encoder is fixed, and fixes each image's augmentation too.
        negative_ranks: An image's unlabelled partners stand between these ranks for its captions.
    """

    priority = 'VERY_HIGH'

    def __init__(
        self,
        rare_count: int = 5,
        feature_cache: str | None = None,
        negative_ranks: Sequence[int] = (100, 1000),
    ) -> None:
        if len(negative_ranks) != 2 or not 1 <= negative_ranks[0] <= negative_ranks[1]:
            raise InputError(f'negative_ranks is {negative_ranks}. Give [first, last], from 1.')
        self.rare_count, self.feature_cache = rare_count, feature_cache
        self.negative_ranks = negative_ranks[0], negative_ranks[1]

    def before_train(self, runner: Runner) -> None:
        model, data = unwrap_model(runner.model), runner.train_dataloader.dataset
        if not isinstance(data, CaptioningDataset):
            raise InputError('A captioner trains on one CaptioningDataset. Set that as the type.')
        model.begin_stage()
        model.eval()
        mixed = model.stage == 'reinforce' and bool(data.unlabelled)
        _check_batches(runner, model, 1 + mixed)
        if mixed:
            data.list_unlabelled()
        if not model.has_vocabulary:
            self._build_vocabulary(runner, model, data)
        if model.stage == 'reinforce':
            texts = map(data.texts_of, range(len(data)))
            model.cider = CiderD(with_end([*map(caption_words, own)]) for own in texts)
        if self.feature_cache and model.stage != 'retrieval_whole' and model.shares_features:
            folder = Path(runner.work_dir, Path(self.feature_cache).expanduser()).resolve()
            data.stores = {kind: cache_features(runner, folder, kind) for kind in {False, mixed}}
        if model.stage == 'mle' and getattr(model.decoder, 'needs_feature_mean', False):
            model.decoder.set_feature_mean(sample_features(runner, _IMAGES_AT_ONCE))
        if mixed:
            data.partners = self._mine(runner, model, data)

    def _build_vocabulary(self, runner: Runner, model: Any, data: CaptioningDataset) -> None:
        texts = (text for index in range(len(data)) for text in data.texts_of(index))
        if not (vocabulary := Vocabulary.of(texts, self.rare_count)).words:
            raise InputError(
                f'{data.ann_file} has no word more than {self.rare_count} times. Lower '
                'default_hooks.captioning.rare_count.'
            )
        model.vocabulary = vocabulary
        runner.logger.info(f'{len(vocabulary.words)} words occur over {self.rare_count} times.')

    @torch.no_grad()
    def _mine(self, runner: Runner, model: Any, data: CaptioningDataset) -> np.ndarray:
        """`(images, _PARTNERS)` unlabelled rows, drawn for each image's captions in turn."""
        rows, pool = embed_unlabelled(runner)
        if not len(rows):
            raise InputError(f'No image in {data.unlabelled} can be read. Check the folder.')
        if unreadable := data.count(True) - len(rows):
            runner.logger.warning(
                f'{unreadable} unlabelled image(s) cannot be read, and are left out.'
            )
        first, last = scaled_ranks(self.negative_ranks, len(rows))
        scaled = f', scaled down from {self.negative_ranks} for so few'
        runner.logger.info(
            f'Negatives come from ranks {first} to {last} of {len(rows)} unlabelled images'
            f'{scaled * ((first, last) != self.negative_ranks)}.'
        )
        found = {}
        for first_of_round in range(0, len(data), _IMAGES_AT_ONCE * runner.world_size):
            exit_if_preempted(runner)
            if (start := first_of_round + _IMAGES_AT_ONCE * runner.rank) >= len(data):
                continue
            texts = [*map(data.texts_of, range(start, min(len(data), start + _IMAGES_AT_ONCE)))]
            queries = model.embed_captions([caption_words(text) for own in texts for text in own])
            ranks = np.random.RandomState(start).randint(first, last + 1, (len(queries), _PARTNERS))
            mined = at_ranks(queries, pool, torch.from_numpy(ranks).to(pool.device)).cpu().numpy()
            counts, turn = np.array([[len(own)] for own in texts]), np.arange(_PARTNERS)
            found[start] = mined[counts.cumsum(axis=0) - counts + turn % counts, turn]
        parts = dict(sorted(item for part in all_gather_object(found) for item in part.items()))
        return rows[np.concatenate([*parts.values()])].astype(np.int32)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        unwrap_model(runner.model).progress = runner.iter / runner.max_iters
