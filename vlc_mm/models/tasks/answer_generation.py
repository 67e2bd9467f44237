"""Open-ended answers from a BERT decoder on top of the encoder (A-OKVQA, the paper's section 6)."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from vlc_mm.checkpoints.metadata import CheckpointMetadata
from vlc_mm.errors import require_fraction
from vlc_mm.models.backbones.encoder import require_vlc_encoder, resolve_arch
from vlc_mm.models.backbones.staged import Images
from vlc_mm.models.heads.decoder import CrossAttentionCache, VLCAnswerDecoder
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.spec import TaskSpec


@MODELS.register_module()
class VLCAnswerGeneration(VLCTask):
    """Generates free-form answers with a BERT decoder, as for A-OKVQA.

    It decodes an answer greedily. For a multiple-choice question, it also picks the most likely
    choice. Training maximizes the likelihood of the annotators' answers, each weighted by its
    frequency. The paper does not specify these details. The model reads the same annotation files
    as `VLCVQA`.

    Args:
        backbone: The config of a `VLCEncoder`.
        decoder: The config of a `VLCAnswerDecoder`.
        choice_share: The weight of the correct choice in a question's loss, from 0 to 1. The
            annotators' answers get the remaining weight. This argument applies only to questions
            that have both a correct choice and annotators' answers.
        **kwargs: The other arguments of `VLCTask`.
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
        """Yield an error message if the checkpoint's decoder `arch` differs from the config's.

        Comparing weight shapes is not enough, because they do not depend on the number of heads.
        """
        if fields.get('task') == type(self).__name__ and 'model' in fields:
            stored = (fields['model'].get('decoder') or {}).get('arch', 'base')
            configured = (self.arguments.get('decoder') or {}).get('arch', 'base')
            if resolve_arch(stored) != resolve_arch(configured):
                yield (
                    f'has a decoder with arch={stored!r}, and the config has {configured!r}. Match '
                    'model.decoder.arch to the checkpoint.'
                )

    def loss(self, images: Images, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        """Compute `loss_answer`, the weighted negative log-likelihood of the reference answers."""
        answers = [self._weigh_answers(sample) for sample in data_samples]
        memory = self._encode_memory(images, data_samples)
        scores = self.log_likelihoods(memory, [list(weighted) for weighted in answers])
        rows = [torch.tensor(list(weighted.values())) for weighted in answers]
        weights = self.on_device(pad_sequence(rows, batch_first=True))
        return {'loss_answer': -(scores * weights).sum() / len(scores)}

    def predict(self, images: Images, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Set `pred_answer` and its probability `pred_score` `(1,)`.

        A sample that has `choices` also gets `pred_choice`, the index of the most likely choice.
        """
        memory = self._encode_memory(images, data_samples)
        answers, scores = self._generate(memory, len(images))
        for sample, answer, score in zip(data_samples, answers, scores.cpu(), strict=True):
            sample.pred_answer = answer
            sample.pred_score = score[None]
        choices = [sample.get('choices') or () for sample in data_samples]
        if any(choices):
            likelihoods = self.log_likelihoods(memory, choices).cpu()
            for sample, row in zip(data_samples, likelihoods, strict=True):
                if sample.get('choices'):
                    sample.pred_choice = int(row[: len(sample.choices)].argmax())
        return list(data_samples)

    def log_likelihoods(
        self, memory: CrossAttentionCache, answers: Sequence[Sequence[str]]
    ) -> Tensor:
        """Compute the log-likelihood of candidate answers, each with its end token.

        Args:
            memory: The encoder's hidden states for B samples, from the decoder's `remember`.
            answers: A list of candidate answers for each sample. A is the length of the longest
                list.

        Returns:
            Log-likelihoods `(B, A)`. Rows with fewer than A candidates are padded with zeros.
        """
        max_count = max(map(len, answers))
        padded = [text for row in answers for text in [*row, *[''] * (max_count - len(row))]]
        tokens = self.tokenizer(padded, self.decoder.max_length)
        ids = tokens.ids.unflatten(0, (-1, max_count))
        states = self.decoder(self.on_device(ids[..., :-1]), memory).flatten(0, 2)

        # Logits over the vocabulary are large, so compute them only where there is a target.
        is_answer = torch.arange(max_count) < torch.tensor([[len(row)] for row in answers])
        index = (tokens.mask[:, 1:] & is_answer.view(-1, 1)).flatten().nonzero()[:, 0]
        targets, index = self.on_device(ids[..., 1:].flatten()[index]), self.on_device(index)
        losses = F.cross_entropy(self._compute_logits(states[index]), targets, reduction='none')
        losses = losses.new_zeros(len(states)).index_copy(0, index, losses)
        return -losses.view(len(answers), max_count, -1).sum(dim=2)

    def _encode_memory(self, images: Images, samples: Sequence[DataSample]) -> CrossAttentionCache:
        """Encode each question with its image, for the decoder to attend to."""
        tokens = self.tokenize(self.texts_of(samples))
        ids, token_mask = self.text_inputs(tokens.ids, tokens.mask)
        patch_mask = self.patch_mask(images, samples)
        encoding = self.encode(images, ids, token_mask, patch_mask)
        states = torch.cat([encoding.text, encoding.class_token, encoding.patches], dim=1)
        mask = states.new_ones(states.shape[:2], dtype=torch.bool)
        mask[:, : ids.shape[1]] = self.on_device(tokens.mask)
        if patch_mask is not None:
            mask[:, -encoding.patches.shape[1] :] = patch_mask.flatten(1)
        return self.decoder.remember(states, mask)

    def _compute_logits(self, states: Tensor) -> Tensor:
        """Compute the next token's logits, over the ids that the tokenizer can decode."""
        return self.decoder.next_logits(states)[:, : len(self.tokenizer.vocabulary)].float()

    def _weigh_answers(self, sample: DataSample) -> dict[str, float]:
        """Return a sample's reference answers with their weights in the loss, which sum to 1."""
        references = sample.get('gt_answer') or ()
        choice_weight = 0.0
        if 'gt_choice' in sample:
            choice_weight = self.choice_share if references else 1.0
        weights = defaultdict[str, float](float)
        for text, count in Counter(references).items():
            weights[text] = (1 - choice_weight) * count / len(references)
        if choice_weight:
            weights[sample.choices[sample.gt_choice]] += choice_weight
        return weights

    def _generate(self, memory: CrossAttentionCache, batch_size: int) -> tuple[list[str], Tensor]:
        """Return each sample's greedy answer, of at least one token, and its probability `(B,)`."""
        start, end = self.tokenizer.convert_tokens_to_ids('[CLS]', '[SEP]')
        special = self.tokenizer.convert_tokens_to_ids('[CLS]', '[PAD]', '[MASK]', '[UNK]')
        banned = self.on_device(torch.tensor(special))
        ids = self.on_device(torch.full((batch_size, 1), start))
        log_prob = self.on_device(torch.zeros(batch_size))
        while ids.shape[1] < self.decoder.max_length and not (ended := ids[:, -1] == end).all():
            states = self.decoder(ids[:, None], memory)[:, 0, -1]
            scores = self._compute_logits(states).log_softmax(dim=1)
            scores.index_fill_(1, banned, -torch.inf)
            if ids.shape[1] == 1:
                scores[:, end] = -torch.inf
            score, token = scores.max(dim=1)
            log_prob += score.masked_fill(ended, 0)
            ids = torch.cat([ids, token.masked_fill(ended, end)[:, None]], dim=1)
        return [self.tokenizer.decode(row) for row in ids.tolist()], log_prob.exp()
