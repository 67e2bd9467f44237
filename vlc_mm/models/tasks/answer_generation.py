"""Open-ended answers, written by a BERT that reads the encoder (section 6, A-OKVQA)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.checkpoints.metadata import CheckpointMetadata
from vlc_mm.errors import require_fraction
from vlc_mm.models.backbones.encoder import require_vlc_encoder, sizes_of
from vlc_mm.models.backbones.staged import Images
from vlc_mm.models.heads.decoder import CrossAttentionCache, VLCAnswerDecoder
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.spec import TaskSpec


@MODELS.register_module()
class VLCAnswerGeneration(VLCTask):
    """Learns the annotators' answers in proportion. It writes greedily, and picks among choices
    by their likelihood.

    Args:
        decoder: The config of a `VLCAnswerDecoder`.
        choice_share: The share of a question's loss that goes to its right choice, if it has one.
    """

    spec = TaskSpec('ask')
    takes_padding = True
    takes_image_tokens = True
    text_field = 'question'

    def __init__(
        self, backbone: dict, decoder: dict | None = None, choice_share: float = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(backbone, **kwargs)
        require_vlc_encoder(self.backbone, 'Answer generation')
        self.choice_share = require_fraction('model.choice_share', choice_share, closed=True)
        vocab_size = self.backbone.vocab_size
        self.decoder = self.build_head(decoder, type=VLCAnswerDecoder, vocab_size=vocab_size)

    def metadata_mismatches(self, fields: CheckpointMetadata) -> Iterator[str]:
        """Compare the decoders' sizes, since no tensor's shape shows the number of heads."""
        if fields.get('task') == type(self).__name__ and 'model' in fields:
            stored = (fields['model'].get('decoder') or {}).get('arch', 'base')
            configured = (self.arguments.get('decoder') or {}).get('arch', 'base')
            if sizes_of(stored) != sizes_of(configured):
                yield (
                    f'has a decoder with arch={stored!r}, and the config has {configured!r}. Match '
                    'model.decoder.arch to the checkpoint.'
                )

    def _remember(self, images: Images, samples: Sequence[DataSample]) -> CrossAttentionCache:
        tokens, patch_mask = self.tokenize(self.texts_of(samples)), self.patch_mask(images, samples)
        ids, token_mask = self.text_inputs(tokens.ids, tokens.mask)
        encoding = self.encode(images, ids, token_mask, patch_mask)
        states = torch.cat([encoding.text, encoding.class_token, encoding.patches], dim=1)
        real = states.new_ones(states.shape[:2], dtype=torch.bool)
        if token_mask is not None:
            real[:, : ids.shape[1]] = token_mask
        if patch_mask is not None:
            real[:, -encoding.patches.shape[1] :] = patch_mask.flatten(1)
        return self.decoder.remember(states, real)

    def log_likelihoods(
        self, memory: CrossAttentionCache, answers: Sequence[Sequence[str]]
    ) -> Tensor:
        """`(B, most answers)`, the end token included. A sample with fewer has zeros after them."""
        most = max(map(len, answers))
        padded = [answer for own in answers for answer in [*own, *[''] * (most - len(own))]]
        tokens = self.tokenizer(padded, self.decoder.max_length)
        ids = tokens.ids.unflatten(0, (-1, most))
        real = torch.arange(most) < torch.tensor([[len(own)] for own in answers])
        read = (tokens.mask[:, 1:] & real.view(-1, 1)).flatten().nonzero()[:, 0]
        states = self.decoder(self.on_device(ids[..., :-1]), memory).flatten(0, 2)
        targets, read = self.on_device(ids[..., 1:].flatten()[read]), self.on_device(read)
        losses = F.cross_entropy(self._next_logits(states[read]), targets, reduction='none')
        spread = losses.new_zeros(len(states)).index_copy(0, read, losses)
        return -spread.view(len(answers), most, -1).sum(dim=2)

    def _next_logits(self, states: Tensor) -> Tensor:
        return self.decoder.next_logits(states)[:, : len(self.tokenizer.vocabulary)].float()

    def _weighted_answers(self, sample: DataSample) -> Counter[str]:
        direct, weights = sample.get('gt_answer') or (), Counter[str]()
        share = (self.choice_share if direct else 1.0) if 'gt_choice' in sample else 0.0
        weights.update({a: (1 - share) * n / len(direct) for a, n in Counter(direct).items()})
        if share:
            weights.update({sample.choices[sample.gt_choice]: share})
        return weights

    def loss(self, images: Images, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        answers = [self._weighted_answers(sample) for sample in data_samples]
        scores = self.log_likelihoods(self._remember(images, data_samples), [*map(list, answers)])
        most = scores.shape[1]
        weights = torch.tensor([[*own.values(), *[0.0] * (most - len(own))] for own in answers])
        return {'loss_answer': -(scores * self.on_device(weights)).sum() / len(scores)}

    def _write(self, memory: CrossAttentionCache, batch: int) -> tuple[list[str], Tensor]:
        """Each sample's greedy answer, of at least one token, and its probability `(B,)`."""
        start, end, *banned = self.tokenizer.ids_of('[CLS]', '[SEP]', '[PAD]', '[MASK]', '[UNK]')
        ids = self.on_device(torch.full((batch, 1), start))
        ended, total = ids[:, 0] == end, self.on_device(torch.zeros(batch))
        while ids.shape[1] < self.decoder.max_length and not ended.all():
            scores = self._next_logits(self.decoder(ids[:, None], memory)[:, 0, -1]).log_softmax(1)
            scores[:, [start, *banned, *[end] * (ids.shape[1] == 1)]] = -torch.inf
            score, token = scores.max(dim=1)
            total = total + score.masked_fill(ended, 0)
            ids = torch.cat([ids, token.masked_fill(ended, end)[:, None]], dim=1)
            ended = ids[:, -1] == end
        return [self.tokenizer.decode(row) for row in ids.tolist()], total.exp()

    def predict(self, images: Images, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Sets `pred_answer`, its probability `pred_score` `(1,)`, and where the sample has
        `choices`, the index `pred_choice`."""
        memory = self._remember(images, data_samples)
        answers, scores = self._write(memory, len(images))
        for sample, answer, score in zip(data_samples, answers, scores.cpu(), strict=True):
            sample.pred_answer, sample.pred_score = answer, score[None]
        choices = [sample.get('choices') or () for sample in data_samples]
        if any(choices):
            likelihoods = self.log_likelihoods(memory, choices).cpu()
            for sample, own, row in zip(data_samples, choices, likelihoods, strict=True):
                if own:
                    sample.pred_choice = int(row[: len(own)].argmax())
        return list(data_samples)
