"""Retrievers for the self-retrieval reward: the paper's GRU, or a trained VLC model.

Each embeds images and captions as unit vectors in one space, so a dot product is their cosine.
"""

from collections.abc import Sequence

import torch
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from vlc_mm.captioning.encoders import VLCFeatures
from vlc_mm.captioning.vocabulary import END_ID, Vocabulary, Words
from vlc_mm.errors import InputError
from vlc_mm.models.heads.contrastive import IMAGE
from vlc_mm.ops.transfer import to_device


@MODELS.register_module()
class GRURetriever(BaseModule):
    """Projects an image's mean feature and a GRU's last hidden state into a joint space.

    Args:
        in_channels: The channels C of the image encoder's features. The captioner sets it.
        vocab_size: The rows of the embedding table. The captioner sets it.
        width: The size of the GRU and of the joint space.
        word_width: The size of the word embeddings.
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
        """Compute unit-length embeddings `(B, width)` from image features `(B, P, C)`."""
        pooled = F.layer_norm(features.mean(dim=1), features.shape[2:])
        return F.normalize(self.image(pooled).float(), dim=1)

    def embed_captions(self, captions: Sequence[Words], vocabulary: Vocabulary) -> Tensor:
        """Compute unit-length embeddings `(N, width)` of N tokenized captions."""
        ids = [torch.tensor(vocabulary.encode(words) or [END_ID]) for words in captions]
        words = self.words(to_device(pad_sequence(ids, batch_first=True), self.words.weight.device))
        lengths = [len(row) for row in ids]
        packed = pack_padded_sequence(words, lengths, batch_first=True, enforce_sorted=False)
        # Autocast would run cuDNN's GRU in fp16, even in a bf16 run, which has no loss scaling.
        with torch.autocast(words.device.type, enabled=False):
            _, last_hidden = self.gru(packed)
            return F.normalize(self.text(last_hidden[0]), dim=1)


@MODELS.register_module()
class VLCRetriever(VLCFeatures):
    """A frozen `VLCRetrieval` model with a contrastive head, used as a captioner's retriever.

    It is already trained, so the captioner needs no retrieval stages. It has its own image
    backbone, so it can also be the captioner's image encoder. Alternatively, it can replace a
    `GRURetriever` for the 'reinforce' stage only. In that case, the retriever encodes the images
    separately from the captioner's image encoder, and no features are cached.

    Args:
        model: The config of the `VLCRetrieval`.
        pretrained: The checkpoint of that model.
    """

    def __init__(self, model: dict, pretrained: str | None = None) -> None:
        super().__init__({'type': 'VLCRetrieval', 'contrastive_head': {}, **model}, pretrained)

    def init_weights(self) -> None:
        """Load `pretrained`, and raise an error if any weight is missing from it."""
        super().init_weights()
        if self.pretrained and self.model.load_report.new:
            raise InputError(
                f'{self.pretrained} has no {self.model.load_report.new[0]}. Give a checkpoint of '
                'vlc_base_retrieval_coco_shortlist.py, or of another model with a contrastive head.'
            )

    def embed_images(self, features: Tensor) -> Tensor:
        """Compute unit-length embeddings `(B, D)` from the features `(B, P, C)` of `forward`."""
        head = self.model.contrastive_head
        return head.embed(IMAGE, head.project(IMAGE, features, None))

    def embed_captions(self, captions: Sequence[Words], vocabulary: Vocabulary) -> Tensor:
        """Compute unit-length embeddings `(N, D)` with VLC's tokenizer. `vocabulary` is unused."""
        tokens = self.model.tokenize([' '.join(words) for words in captions])
        return self.model.embed_texts(tokens.ids, tokens.mask)
