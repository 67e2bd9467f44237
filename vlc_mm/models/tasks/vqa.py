"""Visual question answering as a choice among known answers (appendix B of the paper)."""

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
from vlc_mm.text.answer_lists import load_answers
from vlc_mm.text.answers import compute_soft_targets, normalise_answer


@MODELS.register_module()
class VLCVQA(VLCTask):
    """Answers a question about an image by choosing from a fixed list of answers.

    The head has one sigmoid output for each answer. An output's target is the VQA accuracy that its
    answer would get. Checkpoints store the answer list. The list comes from the first of these
    sources that is available:

    1. The loaded checkpoint, if it has a VQA head. Set `default_hooks.answers.rebuild=True` to
       build a new list from your data instead. Answers that are in both lists keep their weights.
    2. The `answers` argument.
    3. The `vqa_head.num_answers` most common answers in the training data. Answers that VQA's
       normalization makes equal, such as "two" and "2", or "-5" and "5", count as one answer. The
       list contains the most common spelling.

    Args:
        backbone: The config of the backbone. See `VLCTask`.
        vqa_head: The config of a `VLCVQAHead`.
        answers: A list of answers, or the path of a file. The file is a JSON list, an
            `ans2label.json` that maps answers to rows, or a text file with one answer per line.
        pooler: Put BERT's dense layer and tanh before the head, as the authors' release does.
        **kwargs: The other arguments of `VLCTask`.

    Attributes:
        configured_answers: The list that `answers` gave, or None.
    """

    spec = TaskSpec(command='ask', onnx_task='vqa')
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
        answer_list = None if answers is None else load_answers(answers)
        self.configured_answers = answer_list
        defaults = {'num_answers': len(answer_list)} if answer_list else {}
        self.pooler = build_pooler(self.backbone.width, pooler)
        self.vqa_head = self.build_head(vqa_head, type=VLCVQAHead, **defaults)
        size = self.vqa_head.num_answers
        if answer_list and len(answer_list) != size:
            raise InputError(
                f'{answers if isinstance(answers, str) else "model.answers"} lists '
                f'{len(answer_list)} answers, and the head has {size}. Give the list that the head '
                'was trained with, or for a new head remove model.vqa_head.num_answers.'
            )
        # A checkpoint holds the list itself, so its config must not depend on the file.
        self.arguments.update(vqa_head={**(vqa_head or {}), 'num_answers': size}, answers=None)
        self._metadata_bytes += 256 * size  # Room for the list, at 256 bytes an answer.
        self._set_answers(answer_list)

    def _set_answers(self, answers: Sequence[str] | None) -> None:
        """Keep the list in `_shared`, which checkpoints store and EMA's model copy also sees."""
        self._shared.entries['answers'] = list(answers) if answers else None
        exact = {answer: row for row, answer in enumerate(answers or ())}
        # If two answers normalise alike, the one that is already in normal form gets the label.
        self._row_of = {normalise_answer(answer): row for answer, row in exact.items()} | exact

    @property
    def has_answers(self) -> bool:
        """Whether the model has an answer list."""
        return bool(self._shared.entries['answers'])

    @property
    def has_trained_head(self) -> bool:
        """Whether a checkpoint supplied the weights of the head's last layer."""
        report = self.load_report
        return report is not None and 'vqa_head.layers.3.weight' not in report.new

    @property
    def answers(self) -> list[str]:
        """The answer for each output of the head.

        A list built from a small dataset can have fewer answers than the head has outputs.
        """
        self.require_can_predict()
        return self._shared.entries['answers']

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
        """Switch to a new answer list.

        Answers that were in the old list keep their weights, and the weights of the other answers
        are reset. If there is no old list, all answers are reset in a trained head, while an
        untrained head keeps its initial weights.

        Args:
            answers: The new list, with at most as many answers as the head has rows.
        """
        if self._row_of or self.has_trained_head:
            layer = self.vqa_head.layers[-1]
            rows = self.on_device(torch.tensor([self._row_of.get(a, -1) for a in answers]))
            is_new = rows < 0
            layer.weight[: len(answers)] = layer.weight[rows].masked_fill(is_new[:, None], 0)
            layer.bias[: len(answers)] = layer.bias[rows].masked_fill(is_new, self.vqa_head.prior)
        self._set_answers(answers)
        # With this stored, the run can resume with a config that names the old list.
        self._shared.entries['answers_replaced'] = self.configured_answers is not None

    def metadata_mismatches(self, fields: CheckpointMetadata) -> Iterator[str]:
        """Yield an error message if the checkpoint's answer list differs from the config's.

        The caller puts the checkpoint's name in front of the message.
        """
        stored = fields.get('answers')
        was_replaced = fields.get('answers_replaced')
        if stored and not was_replaced and self.configured_answers not in (None, stored):
            yield (
                'has its own answers, and model.answers is not the list that it was trained with. '
                'Remove model.answers. For a new list, set default_hooks.answers.rebuild=True.'
            )

    def adopt(self, fields: CheckpointMetadata) -> None:
        """Apply the settings in a loaded checkpoint's metadata, including its answer list."""
        super().adopt(fields)
        if stored := fields.get('answers'):
            self._shared.entries['answers_replaced'] = bool(fields.get('answers_replaced'))
            self._set_answers(stored)

    def _classify(self, image: ImageTokens, text: TextTokens) -> Tensor:
        states = self.pooler(self.fuse_cls_states(image, text))
        return self.vqa_head(states)[:, : len(self.answers)].float()

    def logits(self, images: Images, samples: Sequence[DataSample]) -> Tensor:
        """Compute float32 logits `(B, answers)` for each sample's `question`."""
        return self._classify(*self.run_stems(images, samples))

    def loss(self, images: Images, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        """Compute `loss_vqa`, and `acc_vqa`, the batch's soft VQA accuracy.

        The loss is the binary cross-entropy against soft targets, which grow with the number of
        annotators in `gt_answer` who gave an answer. A sample with no `gt_answer` uses its
        `gt_choice` instead.
        """
        logits = self.logits(images, data_samples)
        targets = torch.zeros(logits.shape)
        for target, sample in zip(targets, data_samples, strict=True):
            references = sample.get('gt_answer') or [sample.choices[sample.gt_choice]]
            for answer, score in compute_soft_targets(references).items():
                if answer in self._row_of:
                    target[self._row_of[answer]] = score
        targets = self.on_device(targets)
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction='sum') / len(logits)
        accuracy = targets.gather(1, logits.argmax(dim=1, keepdim=True)).mean()
        return {'loss_vqa': loss, 'acc_vqa': accuracy}

    def predict(self, images: Images, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Set `pred_answer`, and set `pred_score` `(1,)` to the answer's estimated VQA accuracy."""
        logits, rows = self.logits(images, data_samples).cpu().max(dim=1)
        for sample, logit, row in zip(data_samples, logits, rows.tolist(), strict=True):
            sample.pred_answer = self.answers[row]
            sample.pred_score = logit.sigmoid()[None]
        return list(data_samples)

    def forward_onnx(self, image: ImageTokens, text: TextTokens) -> dict[str, Tensor]:
        """Compute the outputs `logits` `(B, answers)`, `answer` `(B,)` and `score` `(B,)`.

        `answer` is the index of the best answer, and `score` is the sigmoid of its logit.
        """
        logits = self._classify(image, text)
        return dict(logits=logits, answer=logits.argmax(dim=1), score=logits.amax(dim=1).sigmoid())
