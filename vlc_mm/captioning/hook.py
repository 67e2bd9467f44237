"""The hook that prepares each training stage of a captioner from its training data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from vlc_mm.captioning.dataset import CaptioningDataset
from vlc_mm.captioning.feature_extraction import cache_features, embed_unlabelled, sample_features
from vlc_mm.captioning.negatives import pick_at_ranks, scale_rank_range
from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.vocabulary import Vocabulary, split_caption, split_with_end
from vlc_mm.engine.loop import UpdateTrainLoop
from vlc_mm.engine.preemption import exit_if_preempted
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError

_NEGATIVES_PER_IMAGE = 32
_MINING_CHUNK = 256


def _check_batch_sizes(runner: Runner, model: Any, images_per_sample: int) -> None:
    """Check that an update divides into the reward's pools, and that retrieval has negatives."""
    loop = runner.train_loop
    if not isinstance(loop, UpdateTrainLoop):
        raise InputError("A captioner needs train_cfg.type='UpdateTrainLoop'. Set that.")
    num_images, pool_size = loop.global_batch_size * images_per_sample, model.reward.pool_size
    if model.stage == 'reinforce' and (num_images % pool_size or pool_size % images_per_sample):
        raise InputError(
            f'An update has {num_images} images, {images_per_sample} per sample, which do not '
            f'divide into pools of {pool_size}. Change model.reward.pool_size or '
            'train_cfg.global_batch_size.'
        )
    if model.stage.startswith('retrieval'):
        images_per_step = loop.global_batch_size // loop.accumulation_steps
        message = (
            f'A caption is compared with only the {images_per_step} image(s) in one micro-batch '
            'of all ranks. Raise train_dataloader.batch_size, or use more ranks.'
        )
        if images_per_step < 2:
            raise InputError(message)
        if loop.accumulation_steps > 1:
            runner.logger.warning(message)


@HOOKS.register_module()
class CaptioningHook(Hook):
    """Prepares each training stage of a `SelfRetrievalCaptioner` from the training data.

    It builds the vocabulary, caches image features and mines negative images. In the 'reinforce'
    stage, each labeled image is accompanied by one unlabeled image as a moderately hard negative.
    That image is drawn from 32 candidates, which are mined when the stage starts.

    Args:
        rare_count: Words that occur this many times or fewer are left out of the vocabulary.
        feature_cache: A folder for image features, relative to the work directory, or None for no
            cache. All nodes must share the folder. The cache is used while the image encoder is
            frozen. It stores one version of each image, so set this to None if you use random
            augmentation. ResNet-101's features take 200 KB per image in fp16. On COCO that is 47
            GB, plus 23 GB for the features from before the encoder is fine-tuned. Features are
            recomputed when the weights, the pipeline, or the names or sizes of the images change.
            You can delete the folder between runs.
        negative_ranks: The paper's `(h_min, h_max)`. The unlabeled images are sorted by similarity
            to a caption, and negatives are drawn from this range of positions, counted from 1. The
            most similar images are skipped, because the caption may be true of them. If there are
            few unlabeled images, the range shrinks to stay within the most similar tenth.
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
        """Check the run's settings, and compute what the stage needs from the training data.

        Depending on the stage, that is the vocabulary, CIDEr-D's document frequencies, the
        feature cache, the decoder's mean feature and the mined negatives.
        """
        model, dataset = unwrap_model(runner.model), runner.train_dataloader.dataset
        if not isinstance(dataset, CaptioningDataset):
            raise InputError('A captioner trains on one CaptioningDataset. Set that as the type.')
        model.begin_stage()
        model.eval()
        use_unlabelled = model.stage == 'reinforce' and bool(dataset.unlabelled)
        _check_batch_sizes(runner, model, images_per_sample=2 if use_unlabelled else 1)
        if use_unlabelled:
            dataset.scan_unlabelled()
        if not model.has_vocabulary:
            model.vocabulary = self._build_vocabulary(runner, dataset)
        if model.stage == 'reinforce':
            references = (split_with_end(dataset.get_texts(i)) for i in range(len(dataset)))
            model.cider = CiderD(references)
        if self.feature_cache and model.stage != 'retrieval_whole' and model.shares_features:
            folder = Path(runner.work_dir, Path(self.feature_cache).expanduser()).resolve()
            kinds = (False, True) if use_unlabelled else (False,)
            dataset.feature_stores = {kind: cache_features(runner, folder, kind) for kind in kinds}
        if model.stage == 'mle' and getattr(model.decoder, 'needs_feature_mean', False):
            model.decoder.set_feature_mean(sample_features(runner, count=256))
        if use_unlabelled:
            dataset.negatives = self._mine_negatives(runner, model, dataset)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Tell the model how much of the stage is done, which its loss schedules depend on."""
        unwrap_model(runner.model).progress = runner.iter / runner.max_iters

    def _build_vocabulary(self, runner: Runner, dataset: CaptioningDataset) -> Vocabulary:
        texts = (text for index in range(len(dataset)) for text in dataset.get_texts(index))
        vocabulary = Vocabulary.from_captions(texts, self.rare_count)
        if not vocabulary.words:
            raise InputError(
                f'No word occurs more than {self.rare_count} times in {dataset.ann_file}. Lower '
                'default_hooks.captioning.rare_count.'
            )
        runner.logger.info(f'{len(vocabulary.words)} words occur over {self.rare_count} times.')
        return vocabulary

    @torch.no_grad()
    def _mine_negatives(self, runner: Runner, model: Any, dataset: CaptioningDataset) -> np.ndarray:
        """Return indices `(len(dataset), _NEGATIVES_PER_IMAGE)` of moderately hard negatives.

        The processes take turns at chunks of the labeled images. Each chunk has its own seed, so
        the result does not depend on the number of processes.
        """
        readable, embeddings = embed_unlabelled(runner)
        if not len(readable):
            raise InputError(f'No image in {dataset.unlabelled} can be read. Check the folder.')
        if num_bad := dataset.count_images(unlabelled=True) - len(readable):
            runner.logger.warning(f'{num_bad} unlabelled image(s) cannot be read and are skipped.')
        first, last = scale_rank_range(self.negative_ranks, len(readable))
        log = f'Negatives come from ranks {first} to {last} of {len(readable)} unlabelled images'
        if (first, last) != self.negative_ranks:
            log += f', scaled down from {self.negative_ranks} for so few'
        runner.logger.info(f'{log}.')
        chunks = {}
        for round_start in range(0, len(dataset), _MINING_CHUNK * runner.world_size):
            exit_if_preempted(runner)
            start = round_start + _MINING_CHUNK * runner.rank
            stop = min(start + _MINING_CHUNK, len(dataset))
            if texts := [dataset.get_texts(index) for index in range(start, stop)]:
                chunks[start] = _mine_chunk(model, texts, embeddings, (first, last), seed=start)
        chunks = {start: rows for part in all_gather_object(chunks) for start, rows in part.items()}
        return readable[np.concatenate([chunks[key] for key in sorted(chunks)])].astype(np.int32)


def _mine_chunk(
    model: Any, texts: list[list[str]], images: torch.Tensor, rank_range: tuple[int, int], seed: int
) -> np.ndarray:
    """Draw negatives for B labeled images, each of which cycles through its captions as queries.

    Args:
        model: The captioner.
        texts: The captions of each labeled image.
        images: The embeddings `(M, D)` of the unlabeled images.
        rank_range: The first and last similarity rank to draw from, where 1 is the most similar.
        seed: The seed of the drawn ranks.

    Returns:
        Indices `(B, _NEGATIVES_PER_IMAGE)` into `images`.
    """
    queries = model.embed_captions([split_caption(text) for row in texts for text in row])
    shape = (len(queries), _NEGATIVES_PER_IMAGE)
    ranks = np.random.RandomState(seed).randint(rank_range[0], rank_range[1] + 1, shape)
    mined = pick_at_ranks(queries, images, torch.from_numpy(ranks).to(images.device)).cpu().numpy()
    counts = np.array([[len(row)] for row in texts])
    first_captions, columns = counts.cumsum(axis=0) - counts, np.arange(_NEGATIVES_PER_IMAGE)
    return mined[first_captions + columns % counts, columns]
