"""The captioning model: the loss of each training stage, and prediction.

Shapes use B for images, N for captions, T for tokens, `(P, C)` for the features of one image and
D for the retriever's embedding size.
"""

from collections.abc import Sequence
from itertools import accumulate, chain
from statistics import fmean
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.captioning import generation
from vlc_mm.captioning.base import BaseCaptioner
from vlc_mm.captioning.negatives import ImagePools
from vlc_mm.captioning.reward import Reward
from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.vocabulary import END, END_ID, ends_badly, split_caption, split_with_end
from vlc_mm.errors import InputError, require_fraction
from vlc_mm.models import TaskSpec
from vlc_mm.models.gathering import all_gather_with_grad
from vlc_mm.ops.transfer import to_device, to_host

_DECODINGS = ('greedy', 'sample', 'beam')
_PADDING = -1
_Samples = Sequence[DataSample]
_Captions = list[list[list[str]]]  # For each of B images, N captions as lists of words.


def _list_image_names(samples: _Samples) -> list:
    """Name each sample's labeled image, followed by its unlabeled image if it has one."""
    pairs = ((s.get('img_path', id(s)), s.get('unlabelled_path')) for s in samples)
    return [name for pair in pairs for name in pair if name is not None]


@MODELS.register_module()
class SelfRetrievalCaptioner(BaseCaptioner):
    """Generates captions from which a retriever can find their images.

    The model is trained in stages. `--chain` runs them all by following each config's
    `previous_stage`. To run one stage alone, pass the previous stage's checkpoint as `load_from`.

    | Stage | Trains | Loss |
    |---|---|---|
    | `retrieval_frozen` | The retriever | Hinge loss against the hardest negative image |
    | `retrieval_whole` | The retriever and the image encoder | The same hinge loss |
    | `mle` | The decoder | Cross-entropy of the reference captions |
    | `reinforce` | The decoder, without dropout | REINFORCE |

    The retrieval stages take their negatives from the current micro-batch on every rank, so use a
    batch size that needs no gradient accumulation.

    The reward is CIDEr-D minus `alpha` times the retrieval loss. An unlabeled image gets only the
    retrieval term. CIDEr-D takes its document frequencies from the training captions. It counts the
    end token as a word, because the model would otherwise learn to end captions in mid-phrase, as
    in "a man with a". The log shows `reward_cider`, `reward_retrieval` and `bad_endings`. The last
    is the fraction of captions that are truncated or end in mid-phrase. With the greedy baseline,
    these values include the greedy captions.

    `reward` accepts these keys:

    - `alpha`: The weight of the retrieval reward. The default is 1. With 0, the stage is
      self-critical training on CIDEr-D alone.
    - `pool_size`: The number of images in a pool, which is the set of images from which a caption
      must retrieve its own. The default is 64. The pools do not depend on the number of ranks or on
      gradient accumulation. Two copies of an image are never negatives for each other.
    - `samples`: The number of captions sampled per image. The default is 1.
    - `baseline`: What REINFORCE subtracts from a reward. The default, 'greedy', is the reward of
      the greedy caption. 'others' is the mean reward of the image's other samples.

    Args:
        stage: One of the four stages above.
        image_encoder: The config of a `ResNetFeatures` or `VLCFeatures`. With None, the decoder
            uses the patch features of a `VLCRetriever`.
        retriever: The config of a `GRURetriever` or `VLCRetriever`.
        decoder: The config of a `TopDownDecoder`.
        vocab_size: An upper bound on the size of the vocabulary. `CaptioningHook` builds the
            vocabulary from the training captions, and checkpoints store it.
        max_length: The maximum number of tokens in a caption, including the end token.
        margin: The margin of the retrieval loss.
        all_negatives_until: The fraction of a retrieval stage during which the loss averages over
            all negatives. From a random initialization, training on only the hardest negative can
            collapse all embeddings to one point. The loss then stays at `margin`.
        scheduled_sampling: The probability that the decoder's input is a word sampled from its
            previous prediction, instead of the reference word. During the 'mle' stage, the
            probability rises linearly from 0 to this value.
        reward: The settings of the 'reinforce' stage, as a dict with the keys above.
        decoding: How `predict` generates a caption: 'greedy', 'sample' or 'beam'. None of them
            generates the unknown-word token or an empty caption.
        beam_width: The number of hypotheses in beam search.
        length_penalty: Beam search divides a caption's log-probability by its length to this power.
            With 0, it favors short captions such as "a man".
        repeats: Whether beam search may repeat a trigram.
        data_preprocessor: Must be None. MMPretrain's `get_model` passes it to every model.

    Attributes:
        progress: The fraction of the stage that is done. `CaptioningHook` sets it.
        cider: The CIDEr-D scorer of the reward. `CaptioningHook` sets it.
        targets_per_batch: The average number of target tokens in a micro-batch of the current
            update. The 'mle' loss is divided by it. The training loop sets it.
    """

    spec = TaskSpec('caption', needs_text=False)

    def __init__(
        self,
        stage: str,
        image_encoder: dict | None,
        retriever: dict,
        decoder: dict | None = None,
        vocab_size: int = 10_240,
        max_length: int = 20,
        margin: float = 0.2,
        all_negatives_until: float = 0.0,
        scheduled_sampling: float = 0.25,
        reward: dict | None = None,
        decoding: str = 'beam',
        beam_width: int = 5,
        length_penalty: float = 1.0,
        repeats: bool = False,
        data_preprocessor: None = None,
    ) -> None:
        arguments = dict(locals(), decoder=decoder or {})  # Checkpoints store these.
        del arguments['self'], arguments['__class__']
        if arguments.pop('data_preprocessor') is not None:
            raise InputError('A captioner normalises images itself. Remove data_preprocessor.')
        super().__init__(arguments)
        if decoding not in _DECODINGS:
            raise InputError(f'model.decoding is {decoding!r}. Use one of {_DECODINGS}.')
        if beam_width < 1 or max_length < 2:
            raise InputError('Give a model.beam_width of 1 or more, and a max_length of 2 or more.')
        if length_penalty < 0:
            raise InputError(f'model.length_penalty is {length_penalty}. Give 0 or more.')
        require_fraction('scheduled_sampling', scheduled_sampling, closed=True)
        require_fraction('all_negatives_until', all_negatives_until, closed=True)
        self.margin, self.all_negatives_until = margin, all_negatives_until
        self.scheduled_sampling = scheduled_sampling
        self.reward = Reward(**(reward or {}))
        self.decoding, self.max_length = decoding, max_length
        self.beam_width, self.length_penalty, self.repeats = beam_width, length_penalty, repeats
        self.progress = 0.0
        self.cider: CiderD | None = None
        self.targets_per_batch: float | None = None
        self._pools: ImagePools | None = None

    def forward(
        self,
        images: Tensor | None,
        data_samples: _Samples | None = None,
        mode: str = 'tensor',
        features: Tensor | None = None,
    ) -> Any:
        """Compute image features, the current stage's loss, or predictions.

        Args:
            images: Normalized images `(B, 3, H, W)`, or `(B, 2, 3, H, W)` if each sample also has
                an unlabeled image. None if `features` is given.
            data_samples: The B samples, with their reference captions in `gt_caption`.
            mode: 'tensor', 'loss' or 'predict'.
            features: Cached features `(B, 1 or 2, P, C)`, in place of `images`.

        Returns:
            For 'tensor', the features `(B or 2B, P, C)`. For 'loss', a dict with the loss and the
            values to log. For 'predict', the samples that `predict` returns.
        """
        images, features = self._extract_features(images, features)
        if mode == 'tensor':
            return features
        if mode not in ('loss', 'predict') or data_samples is None:
            raise InputError(f"mode is {mode!r}. Use 'tensor', or 'loss'/'predict' with samples.")
        if mode == 'predict':
            return self.predict(*self.encode_images(images, features), data_samples)
        if self.stage == 'mle':
            return self._compute_mle_loss(features, data_samples)
        if self.stage == 'reinforce':
            return self._compute_reinforce_loss(images, features, data_samples)
        return self._compute_retrieval_loss(self.encode_images(images, features)[1], data_samples)

    def _extract_features(
        self, images: Tensor | None, features: Tensor | None
    ) -> tuple[Tensor | None, Tensor]:
        """Flatten the inputs of `forward` to one row per image, and compute missing features."""
        if images is not None:
            images = images.flatten(0, -4)
        if features is None:
            return images, self.feature_extractor(images)
        return images, features.flatten(0, 1)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.data_preprocessor.device)

    def _compute_retrieval_loss(self, embeddings: Tensor, samples: _Samples) -> dict[str, Tensor]:
        """Compute each reference's hinge loss against the other images of all ranks."""
        references = [split_caption(text) for sample in samples for text in sample.gt_caption]
        names = _list_image_names(samples)
        records = [(name, len(s.gt_caption)) for name, s in zip(names, samples, strict=True)]
        tensors = [embeddings, self.embed_captions(references)]
        (embeddings, queries), records = all_gather_with_grad(tensors, records)
        pools = ImagePools([name for name, _ in records], embeddings)
        positives = torch.repeat_interleave(torch.tensor([count for _, count in records]))
        hinges = pools.compute_hinges(queries, to_device(positives, queries.device), self.margin)
        hardest = hinges.amax(dim=1)
        loss = hinges.mean() if self.progress < self.all_negatives_until else hardest.mean()
        return {'loss_retrieval': loss, 'acc_retrieval': (hardest < self.margin).float().mean()}

    def _compute_mle_loss(self, features: Tensor, samples: _Samples) -> dict[str, Tensor]:
        """Compute the cross-entropy per reference token, with scheduled sampling."""
        targets = to_device(self._pad_targets(samples), features.device)
        step = self.decoder.make_step(features, len(self.vocabulary), generating=False)
        sampling_probability = self.scheduled_sampling * self.progress if self.training else 0
        tokens, state = torch.full_like(targets[..., 0], END_ID), None
        loss = features.new_zeros(())
        for target in targets.unbind(2):
            log_probs, state = step(tokens, state)
            tokens = target.clamp(min=0)
            target_log_probs = log_probs.gather(2, tokens[..., None])[..., 0]
            loss = loss - (target_log_probs * (target != _PADDING)).sum()
            if sampling_probability:
                uniforms = torch.rand_like(target_log_probs)
                predicted = generation.sample_tokens(log_probs.detach(), uniforms)
                tokens = predicted.where(torch.rand_like(uniforms) < sampling_probability, tokens)
        return {'loss_mle': loss / (self.targets_per_batch or self.count_targets(samples))}

    def _encode_targets(self, sample: DataSample) -> list[list[int]]:
        """Return the token ids of each reference caption, truncated to `max_length`.

        A truncated caption has no end token, or the model would learn to stop in mid-sentence.
        """
        references = split_with_end(sample.gt_caption)
        return [self.vocabulary.encode(words)[: self.max_length] for words in references]

    def _pad_targets(self, samples: _Samples) -> Tensor:
        """Return the token ids `(B, N, T)` of all references, filled up with `_PADDING`."""
        targets = [self._encode_targets(sample) for sample in samples]
        length = max(len(ids) for captions in targets for ids in captions)
        padded = np.full((len(targets), max(map(len, targets)), length), _PADDING)
        for image, captions in enumerate(targets):
            for caption, ids in enumerate(captions):
                padded[image, caption, : len(ids)] = ids
        return torch.from_numpy(padded)

    def count_targets(self, samples: _Samples) -> int:
        """Count the reference tokens in the 'mle' stage, and the samples in the other stages.

        The training loop uses the count to weight micro-batches.
        """
        if self.stage != 'mle':
            return len(samples)
        return sum(len(ids) for sample in samples for ids in self._encode_targets(sample))

    @torch.no_grad()
    def before_update(self, batches: Sequence[tuple[dict, int]]) -> None:
        """Embed the images of a whole REINFORCE update, on all ranks, and split them into pools.

        The pools follow the order of the sample stream, so they do not depend on the number of
        ranks or on gradient accumulation. Each micro-batch is changed in place. Its image features
        are stored as `features`, for the forward pass to reuse. Its first sample gets `pool_row`,
        which is the index of the micro-batch's first image among all images of the update.

        Args:
            batches: This rank's micro-batches, each with its position in the sample stream.
        """
        if self.stage != 'reinforce':
            return
        embeddings = []
        for data, _ in batches:
            inputs, samples = self.data_preprocessor(data, True), data['data_samples']
            images, features = self._extract_features(inputs['images'], inputs.get('features'))
            data['features'] = features.unflatten(0, (len(samples), -1))
            embeddings.append(self.encode_images(images, features)[1])
        local_batches = [
            (position, _list_image_names(data['data_samples']), rows.numpy())
            for (data, position), rows in zip(batches, to_host(embeddings), strict=True)
        ]
        all_batches = sorted(chain(*all_gather_object(local_batches)), key=lambda batch: batch[0])
        positions, names, parts = zip(*all_batches, strict=True)
        first_rows = dict(zip(positions, accumulate(map(len, names), initial=0), strict=False))
        all_embeddings = self._to_device(np.concatenate(parts))
        self._pools = ImagePools(list(chain(*names)), all_embeddings, self.reward.pool_size)
        for data, position in batches:
            data['data_samples'][0].pool_row = first_rows[position]

    def _compute_reinforce_loss(
        self, images: Tensor | None, features: Tensor, samples: _Samples
    ) -> dict[str, Tensor]:
        """Sample captions, and compute the REINFORCE loss on `r_cider + alpha * r_retrieval`."""
        captions, log_probs = self._sample_captions(features, samples)
        retrieval = self._compute_retrieval_reward(captions, images, features, samples)
        # A sample's first image is the labelled one. Unlabelled images get no CIDEr reward.
        labelled = slice(None, None, len(features) // len(samples))
        cider = self._compute_cider_reward(captions[labelled], samples)
        rewards = self.reward.alpha * retrieval
        rewards[labelled] += self._to_device(cider)
        is_bad = (ends_badly(c) or len(c) == self.max_length for row in captions for c in row)
        return {
            'loss_reinforce': self.reward.compute_loss(rewards, log_probs),
            'reward_cider': rewards.new_full((), float(cider.mean())),
            'reward_retrieval': retrieval.mean(),
            'bad_endings': rewards.new_full((), fmean(is_bad)),
        }

    def _sample_captions(self, features: Tensor, samples: _Samples) -> tuple[_Captions, Tensor]:
        """Sample `reward.samples` captions per image, and return their log-probabilities too.

        With the greedy baseline, each image's greedy caption follows its sampled captions. It has
        no log-probability.
        """
        step = self.decoder.make_step(features, len(self.vocabulary))
        shape = (len(features) // len(samples), self.reward.samples)
        tokens, log_probs = generation.sample(step, self._draw_uniforms(samples, 'seed', shape))
        if self.reward.baseline == 'greedy':
            start = torch.full_like(tokens[:, :1, 0], END_ID)
            with torch.no_grad():
                greedy_tokens, _ = generation.greedy_search(step, start, self.max_length)
            tokens = torch.cat([tokens, greedy_tokens], dim=1)
        return [[self.vocabulary.decode(ids) for ids in row] for row in tokens.tolist()], log_probs

    def _draw_uniforms(self, samples: _Samples, key: str, shape: tuple) -> Tensor:
        """Draw the random numbers `(B, N, T)` in [0, 1) from which captions are sampled.

        Args:
            samples: Each seeds its own numbers, so that its captions do not depend on the batch.
            key: The field of a sample that holds its seed. Without it, torch draws a seed.
            shape: The number of images per sample, and of captions per image.
        """
        seeds = [s.get(key) if key in s else int(torch.randint(2**62, ())) for s in samples]
        shape = (*shape, self.max_length)
        uniforms = [np.random.default_rng(seed).random(shape, np.float32) for seed in seeds]
        return self._to_device(np.concatenate(uniforms))

    def _compute_cider_reward(self, captions: _Captions, samples: _Samples) -> np.ndarray:
        """Compute CIDEr-D `(B, N)` for the captions of the labeled images.

        The end token counts as a word, but a caption that ran into `max_length` has none.
        """
        if self.cider is None:
            raise InputError('The reward has no document frequencies. Add CaptioningHook.')
        candidates = [[*c, END][: self.max_length] for row in captions for c in row]
        references = [split_with_end(sample.gt_caption) for sample in samples]
        image_indices = [index for index, row in enumerate(captions) for _ in row]
        scores = self.cider.score(candidates, references, image_indices)
        return scores.astype(np.float32).reshape(len(samples), -1)

    @torch.no_grad()
    def _compute_retrieval_reward(
        self, captions: _Captions, images: Tensor | None, features: Tensor, samples: _Samples
    ) -> Tensor:
        """Compute minus each caption's hinge `(B, N)` against the hardest image in its pool."""
        pools, first_row = self._pools, samples[0].get('pool_row')
        if pools is None or first_row is None:  # Without `before_update`, the batch is one pool.
            embeddings = self.encode_images(images, features)[1]
            pools, first_row = ImagePools(_list_image_names(samples), embeddings), 0
        queries = self.embed_captions([words for row in captions for words in row])
        offsets = torch.arange(len(queries), device=queries.device) // len(captions[0])
        hinges = pools.compute_hinges(queries, first_row + offsets, self.margin)
        return -hinges.amax(dim=1).view(len(captions), -1)

    def require_can_predict(self) -> None:
        """Raise `InputError` unless the decoder has been trained to write captions."""
        self.require_stage('mle')

    def predict(self, features: Tensor, embeddings: Tensor, samples: _Samples) -> list[DataSample]:
        """Caption each image, and embed images and captions for `SelfRetrievalMetric`.

        Args:
            features: The image features `(B, P, C)` from `encode_images`.
            embeddings: The image embeddings `(B, D)` from `encode_images`.
            samples: The B samples, which are changed in place.

        Returns:
            The samples, with the CPU tensors `image_embedding` `(D,)` and `caption_embedding`
            `(N, D)`. In the retrieval stages, `caption_embedding` is for the N reference captions.
            In the later stages, it is for one generated caption, which is stored as `pred_caption`
            with its probability as `pred_score` `(1,)`.
        """
        self.require_stage(self.stage)
        if self.stage in ('mle', 'reinforce'):
            tokens, log_probs = self._generate(features, samples)
            captions: list = [[self.vocabulary.decode(ids)] for ids in tokens[:, 0].tolist()]
            for sample, [words], log_prob in zip(samples, captions, log_probs.cpu(), strict=True):
                sample.pred_caption, sample.pred_score = ' '.join(words), log_prob[:1].exp()
        else:
            captions = [[split_caption(text) for text in sample.gt_caption] for sample in samples]
        queries = self.embed_captions([words for row in captions for words in row]).cpu()
        queries_by_image = queries.split([len(row) for row in captions])
        for sample, image, texts in zip(samples, embeddings.cpu(), queries_by_image, strict=True):
            sample.image_embedding, sample.caption_embedding = image.clone(), texts.clone()
        return list(samples)

    def _generate(self, features: Tensor, samples: _Samples) -> tuple[Tensor, Tensor]:
        """Return tokens `(B, N, T)` and log-probabilities `(B, N)`, with the best caption first."""
        step = self.decoder.make_step(features, len(self.vocabulary))
        if self.decoding == 'sample':
            return generation.sample(step, self._draw_uniforms(samples, 'sample_idx', (1, 1)))
        start = features.new_full((len(features), 1), END_ID, dtype=torch.long)
        if self.decoding == 'greedy':
            return generation.greedy_search(step, start, self.max_length)
        return generation.beam_search(
            step, start, self.max_length, self.beam_width, self.length_penalty, self.repeats
        )
