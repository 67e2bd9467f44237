"""Captioning by self-retrieval (Liu et al., 2018): each stage's loss, and prediction."""

from collections.abc import Sequence
from itertools import islice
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
from vlc_mm.captioning.reward import Distractors, Reward
from vlc_mm.captioning.scores.cider import CiderD, Words
from vlc_mm.captioning.vocabulary import END, END_ID, caption_words, ends_badly
from vlc_mm.errors import InputError, require_fraction
from vlc_mm.models.gathering import all_gather_with_grad

_DECODINGS = ('greedy', 'sample', 'beam')


def references_of(sample: DataSample) -> list[Words]:
    return [caption_words(text) for text in sample.gt_caption]


def with_end(captions: Sequence[Words]) -> list[Words]:
    return [(*words, END) for words in captions]


def _names(samples: Sequence[DataSample]) -> list:
    """Each sample's image, and then its unlabelled partner if it has one."""
    own = ((s.get('img_path', id(s)), s.get('unlabelled_path')) for s in samples)
    return [name for pair in own for name in pair if name is not None]


@MODELS.register_module()
class SelfRetrievalCaptioner(BaseCaptioner):
    """Writes captions from which a retriever can find their images.

    Args:
        stage: 'retrieval_frozen', 'retrieval_whole', 'mle' or 'reinforce'.
        image_encoder: A `ResNetFeatures` or `VLCFeatures`; None takes a `VLCRetriever`'s patches.
        retriever: A `GRURetriever` or a `VLCRetriever`.
        decoder: The config of a `TopDownDecoder`.
        vocab_size: Room for the vocabulary. Rows that it does not need are never computed.
        max_length: The most tokens that are written, the end included.
        margin: The retrieval loss's margin.
        all_negatives_until: For this share of a retrieval stage, the loss is the mean over all
            negatives. From a random start, the hardest alone pulls every vector to one point.
        scheduled_sampling: In MLE, the chance of feeding the model its own word rises to this.
        reward: The fields of a `Reward`.
        decoding: 'greedy', 'sample' or 'beam'.
        length_penalty: Beam search divides a log-probability by the length to this power.
        repeats: Whether beam search may write the same three words twice.
        data_preprocessor: Only None, which MMPretrain's `get_model` gives every model.
    """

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
        if data_preprocessor is not None:
            raise InputError('A captioner normalises images itself. Remove data_preprocessor.')
        parts = dict(image_encoder=image_encoder, retriever=retriever, decoder=decoder or {})
        options = dict(max_length=max_length, decoding=decoding, beam_width=beam_width)
        options.update(margin=margin, scheduled_sampling=scheduled_sampling, reward=reward)
        options.update(length_penalty=length_penalty, repeats=repeats)
        options.update(all_negatives_until=all_negatives_until)
        super().__init__(dict(stage=stage, vocab_size=vocab_size, **parts, **options))
        if decoding not in _DECODINGS:
            raise InputError(f'model.decoding is {decoding!r}. Use one of {_DECODINGS}.')
        if beam_width < 1 or max_length < 2:
            raise InputError('Give a model.beam_width of 1 or more, and a max_length of 2 or more.')
        if length_penalty < 0:
            raise InputError(f'model.length_penalty is {length_penalty}. Give 0 or more.')
        self.length_penalty, self.repeats = length_penalty, repeats
        self.max_length, self.margin = max_length, margin
        self.decoding, self.beam_width = decoding, beam_width
        self.scheduled_sampling = require_fraction('scheduled_sampling', scheduled_sampling, True)
        self.all_negatives_until = require_fraction(
            'all_negatives_until', all_negatives_until, True
        )
        self.reward = Reward(**(reward or {}))
        # `CaptioningHook` and the loop set these.
        self.progress = 0.0
        self.cider: CiderD | None = None
        self.targets_per_batch: float | None = None
        self._distractors: Distractors | None = None

    def forward(
        self,
        images: Tensor | None,
        data_samples: Sequence[DataSample] | None = None,
        mode: str = 'tensor',
        features: Tensor | None = None,
    ) -> Any:
        """`images` may be `(B, 2, 3, H, W)`, and `features` are `(B, 1 or 2, P, C)`."""
        if images is not None:
            images = images.flatten(0, -4)
        features = self.seeing_part(images) if features is None else features.flatten(0, 1)
        if mode == 'tensor':
            return features
        if mode not in ('loss', 'predict') or data_samples is None:
            raise InputError(
                f"mode is {mode!r}. Use 'tensor', or 'loss' or 'predict' with samples."
            )
        if mode == 'predict':
            return self.predict(*self.see(images, features), data_samples)
        if self.stage == 'mle':
            return self._likelihood_loss(features, data_samples)
        if self.stage != 'reinforce':
            return self._retrieval_loss(self.see(images, features)[1], data_samples)
        if self._distractors is not None and 'pool_row' in data_samples[0]:
            distractors, first = self._distractors, data_samples[0].pool_row
        else:
            distractors, first = (
                Distractors.of(self.see(images, features)[1], _names(data_samples)),
                0,
            )
        return self._reinforce_loss(features, data_samples, distractors, first)

    def _retrieval_loss(self, images: Tensor, samples: Sequence[DataSample]) -> dict[str, Tensor]:
        captions = self.embed_captions([words for s in samples for words in references_of(s)])
        own = [*zip(_names(samples), (len(s.gt_caption) for s in samples), strict=True)]
        (images, captions), everyone = all_gather_with_grad([images, captions], own)
        names, counts = zip(*everyone, strict=True)
        rows = torch.repeat_interleave(torch.tensor(counts)).to(images.device)
        hinges = Distractors.of(images, names).hinges(captions, rows, self.margin)
        hardest = hinges.amax(dim=1)
        loss = hinges.mean() if self.progress < self.all_negatives_until else hardest.mean()
        return {'loss_retrieval': loss, 'acc_retrieval': (hardest < self.margin).float().mean()}

    def _targets(self, sample: DataSample) -> list[list[int]]:
        """A caption that is cut has no end, or the model would learn to stop in mid-sentence."""
        return [
            self.vocabulary.encode(w)[: self.max_length] for w in with_end(references_of(sample))
        ]

    def count_targets(self, samples: Sequence[DataSample]) -> int:
        if self.stage != 'mle':
            return len(samples)
        return sum(len(ids) for sample in samples for ids in self._targets(sample))

    def _likelihood_loss(
        self, features: Tensor, samples: Sequence[DataSample]
    ) -> dict[str, Tensor]:
        rows = [*map(self._targets, samples)]
        padded = np.full((len(rows), max(map(len, rows)), max(len(i) for r in rows for i in r)), -1)
        for image, own in enumerate(rows):
            for caption, ids in enumerate(own):
                padded[image, caption, : len(ids)] = ids
        targets = torch.from_numpy(padded).to(features.device)
        step = self.decoder.reading(features, len(self.vocabulary), writing=False)
        chance = self.scheduled_sampling * self.progress * self.training
        tokens, state, total = (
            torch.full_like(targets[..., 0], END_ID),
            None,
            features.new_zeros(()),
        )
        for wanted in targets.unbind(2):
            scores, state = step(tokens, state)
            tokens = wanted.clamp(min=0)
            total = total - (scores.gather(2, tokens[..., None])[..., 0] * (wanted >= 0)).sum()
            if chance:
                own_words = generation.draw(scores.detach(), torch.rand_like(scores[..., 0]))
                tokens = own_words.where(torch.rand_like(scores[..., 0]) < chance, tokens)
        return {'loss_mle': total / (self.targets_per_batch or int((padded >= 0).sum()))}

    @torch.no_grad()
    def before_update(self, batches: Sequence[tuple[dict, int]]) -> None:
        """Form the pools from a whole update, given as each batch with its place in the stream.

        Pools then follow the stream's order, whatever the ranks and the accumulation.
        """
        if self.stage != 'reinforce':
            return
        own = []
        for data, position in batches:
            inputs, samples = self.data_preprocessor(data, True), data['data_samples']
            images, features = inputs['images'], inputs.get('features')
            given = (
                (images.flatten(0, -4), None)
                if features is None
                else (None, features.flatten(0, 1))
            )
            features, embeddings = self.see(*given)
            data['features'] = features.unflatten(0, (len(samples), -1))  # They are needed again.
            own.append((position, embeddings.cpu().numpy(), _names(samples)))
        parts = sorted((p for rank in all_gather_object(own) for p in rank), key=lambda p: p[0])
        embeddings = torch.from_numpy(np.concatenate([part[1] for part in parts]))
        names = [name for part in parts for name in part[2]]
        device = self.data_preprocessor.device
        self._distractors = Distractors.of(embeddings.to(device), names, self.reward.pool_size)
        for data, position in batches:
            data['data_samples'][0].pool_row = sum(len(p[2]) for p in parts if p[0] < position)

    def _draws(self, samples: Sequence[DataSample], key: str, each: int, count: int) -> Tensor:
        """Uniform `(B * each, count, T)`, from each sample's seed where it has one."""
        shape = (each, count, self.max_length)
        seeds = [s.get(key) if key in s else int(torch.randint(2**62, ())) for s in samples]
        draws = [np.random.default_rng(seed).random(shape, np.float32) for seed in seeds]
        return torch.from_numpy(np.concatenate(draws)).to(self.data_preprocessor.device)

    def _reinforce_loss(
        self, features: Tensor, samples: Sequence[DataSample], distractors: Distractors, first: int
    ) -> dict[str, Tensor]:
        if self.cider is None:
            raise InputError('The reward has no document frequencies. Add CaptioningHook.')
        reward, each = self.reward, len(features) // len(samples)
        step = self.decoder.reading(features, len(self.vocabulary))
        drawn, log_probabilities = generation.sampled(
            step, self._draws(samples, 'seed', each, reward.samples)
        )
        with torch.no_grad():
            written = drawn.tolist()
            if reward.baseline == 'greedy':
                best, _ = generation.greedy(
                    step, torch.zeros_like(drawn[:, :1, 0]), self.max_length
                )
                written = [own + more for own, more in zip(written, best.tolist(), strict=True)]
            count, flat = len(written[0]), [ids for own in written for ids in own]
            captions = [*map(self.vocabulary.decode, flat)]
            # The end counts as a word, and only where it was written.
            ended = [[*c, END] if len(c) < self.max_length else c for c in captions]
            labelled = [row for row in range(len(flat)) if row // count % each == 0]
            cider = np.zeros(len(flat), np.float32)
            cider[labelled] = self.cider.score(
                [ended[row] for row in labelled],
                [with_end(references_of(sample)) for sample in samples],
                [row // count // each for row in labelled],
            )
            rows = first + torch.arange(len(flat), device=drawn.device) // count
            retrieval = -distractors.hinges(self.embed_captions(captions), rows, self.margin).amax(
                1
            )
            rewards = torch.from_numpy(cider).to(retrieval) + reward.alpha * retrieval
        bad = fmean(ends_badly(c) or len(c) == self.max_length for c in captions)
        return {
            'loss_reinforce': reward.loss(rewards.view(-1, count), log_probabilities),
            'reward_cider': retrieval.new_tensor(cider[labelled].mean()),
            'reward_retrieval': retrieval.mean(),
            'bad_endings': retrieval.new_tensor(bad),
        }

    def predict(
        self, features: Tensor, embeddings: Tensor, samples: Sequence[DataSample]
    ) -> list[DataSample]:
        """Sets `image_embedding` `(D,)` and `caption_embedding` `(N, D)`.

        The retrieval stages embed the N references. The later ones write `pred_caption`, with its
        probability `pred_score` `(1,)`, and embed that.
        """
        self.require_stage(self.stage)
        if self.stage in ('mle', 'reinforce'):
            tokens, scores = self._write(features, samples)
            captions = [[self.vocabulary.decode(ids)] for ids in tokens[:, 0].tolist()]
            for sample, [words], score in zip(samples, captions, scores.cpu(), strict=True):
                sample.pred_caption, sample.pred_score = ' '.join(words), score[:1].exp()
        else:
            captions = [[*map(list, references_of(sample))] for sample in samples]
        embedded = iter(self.embed_captions([words for own in captions for words in own]).cpu())
        for sample, image, own in zip(samples, embeddings.cpu(), captions, strict=True):
            sample.image_embedding = image.clone()
            sample.caption_embedding = torch.stack([*islice(embedded, len(own))])
        return list(samples)

    def _write(self, features: Tensor, samples: Sequence[DataSample]) -> tuple[Tensor, Tensor]:
        step = self.decoder.reading(features, len(self.vocabulary))
        if self.decoding == 'sample':
            return generation.sampled(step, self._draws(samples, 'sample_idx', 1, 1))
        start = features.new_zeros(len(features), 1, dtype=torch.long)
        if self.decoding == 'greedy':
            return generation.greedy(step, start, self.max_length)
        return generation.beam_search(
            step, start, self.max_length, self.beam_width, self.length_penalty, self.repeats
        )
