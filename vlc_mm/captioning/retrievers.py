"""Retrievers for the reward. Each embeds images and captions as unit vectors of one space."""

from collections.abc import Sequence

import torch
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from vlc_mm.captioning.encoders import VLCFeatures
from vlc_mm.captioning.scores.cider import Words
from vlc_mm.captioning.vocabulary import END_ID, Vocabulary
from vlc_mm.errors import InputError
from vlc_mm.models.heads.contrastive import IMAGE


@MODELS.register_module()
class GRURetriever(BaseModule):
    """Projects the mean of the captioner's features, and a GRU's last state.

    Args:
        width: The size of the GRU and of the joint space.
    """

    pretrained = None

    def __init__(
        self, in_channels: int, vocab_size: int, width: int = 1024, word_width: int = 300
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, word_width)
        self.gru = nn.GRU(word_width, width, batch_first=True)
        self.text = nn.Linear(width, width)
        self.image = nn.Linear(in_channels, width)

    def embed_images(self, features: Tensor) -> Tensor:
        pooled = F.layer_norm(features.mean(dim=1), features.shape[2:])
        return F.normalize(self.image(pooled).float(), dim=1)

    def embed_captions(self, captions: Sequence[Words], vocabulary: Vocabulary) -> Tensor:
        rows = [torch.tensor(vocabulary.encode(words) or [END_ID]) for words in captions]
        words = self.words(pad_sequence(rows, batch_first=True).to(self.words.weight.device))
        packed = pack_padded_sequence(words, [*map(len, rows)], True, enforce_sorted=False)
        # Autocast would run cuDNN's GRU in fp16, also where bf16 leaves the loss unscaled.
        with torch.autocast(words.device.type, enabled=False):
            return F.normalize(self.text(self.gru(packed)[1][0]), dim=1)


@MODELS.register_module()
class VLCRetriever(VLCFeatures):
    """A trained `VLCRetrieval`'s contrastive head. It encodes images itself, and stays fixed."""

    def __init__(self, model: dict, pretrained: str | None = None) -> None:
        super().__init__({'type': 'VLCRetrieval', 'contrastive_head': {}, **model}, pretrained)

    def init_weights(self) -> None:
        super().init_weights()
        if self.pretrained and self.model.load_report.new:
            raise InputError(
                f'{self.pretrained} has no {self.model.load_report.new[0]}. Give a checkpoint of '
                'vlc_base_retrieval_coco_shortlist.py, or of another model with a contrastive head.'
            )

    def embed_images(self, features: Tensor) -> Tensor:
        head = self.model.contrastive_head
        return head.embed(IMAGE, head.project(IMAGE, features, None))

    def embed_captions(self, captions: Sequence[Words], vocabulary: Vocabulary) -> Tensor:
        tokens = self.model.tokenize([' '.join(words) for words in captions])
        return self.model.embed_texts(tokens.ids, tokens.mask)
