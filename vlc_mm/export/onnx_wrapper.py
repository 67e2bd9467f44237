"""Each task's `predict` from tensors to tensors, with no branch that depends on their values."""

from typing import Any

import torch
from torch import Tensor, nn

from vlc_mm.models import VLCVQA, VLCGrounding
from vlc_mm.models.backbones.staged import Encoding
from vlc_mm.models.heads.contrastive import IMAGE, TEXT
from vlc_mm.ops import cosine_affinity

INPUTS = ('images', 'input_ids', 'attention_mask')


class Network(nn.Module):
    task: str
    outputs: tuple[str, ...]

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, ids: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        """`images` are `(B, H, W, 3)` RGB bytes, and `mask` is 0 on padding."""
        pixels, planes = self.model.data_preprocessor, images.float().permute(0, 3, 1, 2)
        # The model's own input is BGR, so without `to_rgb` it never sees RGB.
        planes = planes if pixels.to_rgb else planes.flip(1)
        return self.predict((planes - pixels.mean) / pixels.std, ids, mask != 0)

    def predict(self, images: Tensor, ids: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def encode(self, images: Tensor, ids: Tensor, mask: Tensor, patches: bool = False) -> Encoding:
        """Of the text's states, only that of [CLS]."""
        rows = torch.zeros_like(ids[:, :1])
        return self.model.backbone(images, ids, mask, text_rows=rows, read_patches=patches)


class _Grounding(Network):
    """Its box is added to the traced graph by `decoder.py`."""

    task, outputs = 'grounding', ('affinity', 'score')

    def predict(self, images: Tensor, ids: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        encoding = self.encode(images, ids, mask, patches=True)
        cosines = cosine_affinity(encoding.text, encoding.patches)[:, 0]
        return cosines.unflatten(1, encoding.grid), cosines.amax(dim=1)


class _Matching(Network):
    task, outputs = 'matching', ('score',)

    def predict(self, images: Tensor, ids: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        model = self.model
        score = model.score(model.itm_head(self.encode(images, ids, mask).text[:, 0]))
        if getattr(model, 'add_similarity', False):
            head = model.contrastive_head
            read = head.embed(TEXT, head.project(TEXT, model.backbone.encode_text(ids, mask), mask))
            seen = head.embed(IMAGE, head.project(IMAGE, model.backbone(images).patches, None))
            score = score + head.scale * (seen * read).sum(dim=1)
        return (score,)


class _VQA(Network):
    task, outputs = 'vqa', ('logits', 'answer', 'score')

    def predict(self, images: Tensor, ids: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        model, states = self.model, self.encode(images, ids, mask).text[:, 0]
        logits = model.vqa_head(model.pooler(states))[:, : len(model.answers)]
        return logits, logits.argmax(dim=1), logits.amax(dim=1).sigmoid()


def network_of(model: nn.Module) -> Network:
    if isinstance(model, VLCGrounding):
        return _Grounding(model).eval()
    return (_VQA if isinstance(model, VLCVQA) else _Matching)(model).eval()
