"""BERT as a left-to-right decoder that attends to the encoder's states (section 6)."""

from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.checkpoints.converters import bert
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.embeddings import BERT_NORM_EPS, TextEmbedding
from vlc_mm.models.backbones.encoder import sizes_of


class CrossAttentionCache(NamedTuple):
    """Each layer's keys and values of the encoder's states, and `(B, S)` false on padding."""

    layers: list[tuple[Tensor, Tensor]]
    mask: Tensor | None


class _Attention(nn.Module):
    def __init__(self, width: int, source_width: int, heads: int, drop_rate: float) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(source_width, width)
        self.value = nn.Linear(source_width, width)
        self.proj = nn.Linear(width, width)
        self.drop = nn.Dropout(drop_rate)
        self.norm = nn.LayerNorm(width, eps=BERT_NORM_EPS)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def read(self, source: Tensor) -> tuple[Tensor, Tensor]:
        return self._split(self.key(source)), self._split(self.value(source))

    def forward(self, x: Tensor, read: tuple[Tensor, Tensor], **masking: Any) -> Tensor:
        query = self._split(self.query(x))
        attended = F.scaled_dot_product_attention(query, *read, **masking)
        return self.norm(x + self.drop(self.proj(attended.transpose(1, 2).flatten(2))))


class _Layer(nn.Module):
    def __init__(self, source_width: int, sizes: dict[str, int], drop_rate: float) -> None:
        super().__init__()
        width, heads = sizes['width'], sizes['heads']
        self.own = _Attention(width, width, heads, drop_rate)
        self.cross = _Attention(width, source_width, heads, drop_rate)
        self.fc1 = nn.Linear(width, sizes['mlp_width'])
        self.fc2 = nn.Linear(sizes['mlp_width'], width)
        self.drop = nn.Dropout(drop_rate)
        self.norm = nn.LayerNorm(width, eps=BERT_NORM_EPS)

    def forward(self, x: Tensor, read: tuple[Tensor, Tensor], mask: Tensor | None) -> Tensor:
        """A sample's answers, `x` `(B, N, L, D)`, share its keys and values."""
        answers = x.flatten(0, 1)
        answers = self.own(answers, self.own.read(answers), is_causal=True)
        x = self.cross(answers.reshape(len(x), -1, x.shape[-1]), read, attn_mask=mask).view_as(x)
        return self.norm(x + self.drop(self.fc2(F.gelu(self.fc1(x)))))


@MODELS.register_module()
class VLCAnswerDecoder(BaseModule):
    """BERT with a causal mask and new cross-attention. It shares the encoder's vocabulary.

    Args:
        arch: As for `VLCEncoder`.
        max_length: The most tokens in an answer, [CLS] and [SEP] included.
        pretrained: The BERT to start from, by Hugging Face name or folder.
    """

    _is_init: bool

    def __init__(
        self,
        in_channels: int,
        vocab_size: int,
        arch: str | dict = 'base',
        max_length: int = 16,
        drop_rate: float = 0.1,
        pretrained: str | None = None,
    ) -> None:
        super().__init__()
        sizes = sizes_of(arch)
        width, self.max_length, self.pretrained = sizes['width'], max_length, pretrained
        self.embed = TextEmbedding(vocab_size, max_length, width, False, drop_rate)
        layers = [_Layer(in_channels, sizes, drop_rate) for _ in range(sizes['depth'])]
        self.layers: Any = nn.ModuleList(layers)
        norm = nn.LayerNorm(width, eps=BERT_NORM_EPS)
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), norm)
        self.word_bias = nn.Parameter(torch.zeros(vocab_size))

    def init_weights(self) -> None:
        if self.pretrained is None or self._is_init:
            return
        stored, own = bert.convert(read_checkpoint(self.pretrained)), self.state_dict()
        if 'embed.positions' in stored:
            stored['embed.positions'] = stored['embed.positions'][: self.max_length]
        needed = [key for key in own if key in stored or '.cross.' not in key]
        unfit = [k for k in needed if k not in stored or stored[k].shape != own[k].shape]
        if unfit := unfit or [k for k in stored if k.startswith('layers.') and k not in own]:
            raise InputError(
                f'{self.pretrained} does not fit the decoder at {unfit[0]}. Give a BERT with its '
                "MLM head, of the size in model.decoder.arch and with the encoder's vocabulary."
            )
        self.load_state_dict({key: stored[key] for key in needed}, strict=False)
        print_log(f'Decoder from {self.pretrained}: {len(needed)} tensors', logger='current')
        self._is_init = True

    def remember(self, states: Tensor, mask: Tensor | None) -> CrossAttentionCache:
        return CrossAttentionCache([layer.cross.read(states) for layer in self.layers], mask)

    def forward(self, ids: Tensor, memory: CrossAttentionCache) -> Tensor:
        """The states `(B, N, L, D)` of N answers `(B, N, L)` to each sample."""
        x = self.embed(ids.flatten(0, 1)).unflatten(0, ids.shape[:2])
        mask = None if memory.mask is None else memory.mask[:, None, None]
        for layer, read in zip(self.layers, memory.layers, strict=True):
            x = layer(x, read, mask)
        return x

    def next_logits(self, states: Tensor) -> Tensor:
        return F.linear(self.transform(states), self.embed.words, self.word_bias)
