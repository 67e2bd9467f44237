"""Visual question answering as a choice among known answers (appendix B)."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.checkpoints.metadata import CheckpointMetadata
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.staged import Images, ImageTokens, TextTokens
from vlc_mm.models.heads.classifier import VLCVQAHead
from vlc_mm.models.heads.itm import build_pooler
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.spec import TaskSpec
from vlc_mm.text.answer_lists import checked_answers
from vlc_mm.text.answers import normalise_answer, soft_targets


@MODELS.register_module()
class VLCVQA(VLCTask):
    """Scores every answer of a list from [CLS].

    Args:
        vqa_head: The config of a `VLCVQAHead`.
        answers: The list, or a file that holds it. With None it comes from the checkpoint or, for
            a new head, through `AnswerListHook` from the training data.
        pooler: Put BERT's dense layer and tanh first, as the authors' release does.
    """

    spec = TaskSpec('ask', onnx_task='vqa')
    takes_padding = True
    takes_image_tokens = True
    text_field = 'question'

    def __init__(
        self,
        backbone: dict,
        vqa_head: dict | None = None,
        answers: str | Sequence[str] | None = None,
        pooler: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        self.configured_answers = listed = None if answers is None else checked_answers(answers)
        size = {'num_answers': len(listed)} if listed else {}
        self.pooler = build_pooler(self.backbone.width, pooler)
        self.vqa_head = self.build_head(vqa_head, type=VLCVQAHead, **size)
        rows = self.vqa_head.num_answers
        if listed and len(listed) != rows:
            raise InputError(
                f'{answers if isinstance(answers, str) else "model.answers"} lists {len(listed)} '
                f'answers, and the head has {rows}. Give the list that the head was trained with, '
                'or for a new head remove model.vqa_head.num_answers.'
            )
        self.arguments.update(vqa_head={**(vqa_head or {}), 'num_answers': rows}, answers=None)
        self._spare_room += 256 * rows
        self._hold(listed)

    def _hold(self, answers: Sequence[str] | None) -> None:
        self._shared.facts['answers'] = answers and list(answers)
        rows = list(enumerate(answers or ()))
        # Where two answers normalise alike, the one that is already normal is taught.
        self._rows = {normalise_answer(a): row for row, a in rows} | {a: row for row, a in rows}

    @property
    def has_answers(self) -> bool:
        return bool(self._shared.facts['answers'])

    @property
    def has_trained_head(self) -> bool:
        return (
            self.load_report is not None and 'vqa_head.layers.3.weight' not in self.load_report.new
        )

    @property
    def answers(self) -> list[str]:
        """The answer of each row of the head. A list built from little data leaves rows unused."""
        self.require_can_predict()
        return self._shared.facts['answers']

    def require_can_predict(self) -> None:
        """Raise `InputError` unless the model has an answer list."""
        if not self.has_answers:
            source = self.load_report.source if self.load_report else 'The model'
            raise InputError(
                f'{source} has no answer list. Set model.answers=FILE, the list that its head was '
                "trained with; the authors' heads follow VQAv2's standard ans2label.json."
            )

    @torch.no_grad()
    def replace_answers(self, answers: Sequence[str]) -> None:
        """Answers that were known keep their weights, and the others start afresh."""
        known = self._rows
        if known or self.has_trained_head:
            last = self.vqa_head.layers[-1]
            rows = torch.tensor([known.get(answer, -1) for answer in answers])
            weight, bias, new = last.weight[rows], last.bias[rows], (rows < 0).to(last.bias.device)
            last.weight[: len(rows)] = weight.masked_fill(new[:, None], 0)
            last.bias[: len(rows)] = bias.masked_fill(new, self.vqa_head.prior)
        self._hold(answers)
        self._shared.facts['answers_replaced'] = self.configured_answers is not None

    def metadata_mismatches(self, fields: CheckpointMetadata) -> Iterator[str]:
        """Compare the stored answer list with the config's."""
        stored = fields.get('answers')
        # A run that replaced its config's list must be able to resume with that same config.
        if (
            stored
            and self.configured_answers not in (None, stored)
            and not fields.get('answers_replaced')
        ):
            yield (
                'has its own answers, and model.answers is not the list that it was trained with. '
                "Remove that; to train on your data's, set default_hooks.answers.rebuild=True."
            )

    def adopt(self, fields: CheckpointMetadata) -> None:
        """Take the checkpoint's answer list too."""
        super().adopt(fields)
        if stored := fields.get('answers'):
            self._shared.facts['answers_replaced'] = bool(fields.get('answers_replaced'))
            self._hold(stored)

    def forward_onnx(self, image: ImageTokens, text: TextTokens) -> dict[str, Tensor]:
        """Compute `logits` `(B, answers)`, and the best `answer`'s index and `score`, each `(B,)`."""
        logits = self._answer_logits(self.fused_cls_states(image, text))
        return dict(logits=logits, answer=logits.argmax(dim=1), score=logits.amax(dim=1).sigmoid())

    def _answer_logits(self, cls_states: Tensor) -> Tensor:
        return self.vqa_head(self.pooler(cls_states))[:, : len(self.answers)].float()

    def logits(self, images: Images, samples: Sequence[DataSample]) -> Tensor:
        tokens = self.tokenize(self.texts_of(samples))
        patch_mask = self.patch_mask(images, samples)
        states = self.cls_states(images, tokens.ids, tokens.mask, patch_mask=patch_mask)
        return self._answer_logits(states)

    def loss(self, images: Images, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        logits = self.logits(images, data_samples)
        targets = torch.zeros(logits.shape)
        for row, sample in zip(targets, data_samples, strict=True):
            given = sample.get('gt_answer') or [sample.choices[sample.gt_choice]]
            for answer, credit in soft_targets(given).items():
                if answer in self._rows:
                    row[self._rows[answer]] = credit
        targets = self.on_device(targets)
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction='sum') / len(logits)
        earned = targets.gather(1, logits.argmax(dim=1, keepdim=True))
        return {'loss_vqa': loss, 'acc_vqa': earned.mean()}

    def predict(self, images: Images, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Sets `pred_answer`, and `pred_score` `(1,)`: the accuracy that it expects to earn."""
        logits, rows = self.logits(images, data_samples).cpu().max(dim=1)
        for sample, logit, row in zip(data_samples, logits, rows.tolist(), strict=True):
            sample.pred_answer, sample.pred_score = self.answers[row], logit.sigmoid()[None]
        return list(data_samples)
