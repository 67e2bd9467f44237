"""The decoder that writes answers: BERT, run left to right, with cross-attention (section 6)."""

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
from vlc_mm.models.backbones.encoder import resolve_arch
from vlc_mm.models.heads.layers import build_mlm_transform
from vlc_mm.ops.attention import merge_heads, split_heads

KeysAndValues = tuple[Tensor, Tensor]


class CrossAttentionCache(NamedTuple):
    """The encoder's output, projected once so that every decoding step can attend to it.

    Attributes:
        layers: Each decoder layer's keys and values, both `(B, heads, S, head_width)`.
        mask: Booleans `(B, S)`, false on padding, or None if there is no padding.
    """

    layers: list[KeysAndValues]
    mask: Tensor | None


class _Attention(nn.Module):
    """BERT's attention sublayer, with its residual connection and the LayerNorm after it."""

    def __init__(self, width: int, source_width: int, heads: int, drop_rate: float) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(source_width, width)
        self.value = nn.Linear(source_width, width)
        self.proj = nn.Linear(width, width)
        self.drop = nn.Dropout(drop_rate)
        self.norm = nn.LayerNorm(width, eps=BERT_NORM_EPS)

    def project_source(self, source: Tensor) -> KeysAndValues:
        """Compute the keys and values of the hidden states `(B, S, source_width)` to attend to."""
        key, value = self.key(source), self.value(source)
        return split_heads(key, self.heads), split_heads(value, self.heads)

    def forward(self, x: Tensor, source: KeysAndValues, **masking: Any) -> Tensor:
        """Attend from `x` `(B, L, width)`. `masking` goes to `scaled_dot_product_attention`."""
        query = split_heads(self.query(x), self.heads)
        attended = F.scaled_dot_product_attention(query, *source, **masking)
        return self.norm(x + self.drop(self.proj(merge_heads(attended))))


class _DecoderLayer(nn.Module):
    """Causal self-attention (`own`), cross-attention to the encoder (`cross`), and an MLP."""

    def __init__(self, source_width: int, sizes: dict[str, int], drop_rate: float) -> None:
        super().__init__()
        width, heads = sizes['width'], sizes['heads']
        self.own = _Attention(width, width, heads, drop_rate)
        self.cross = _Attention(width, source_width, heads, drop_rate)
        self.fc1 = nn.Linear(width, sizes['mlp_width'])
        self.fc2 = nn.Linear(sizes['mlp_width'], width)
        self.drop = nn.Dropout(drop_rate)
        self.norm = nn.LayerNorm(width, eps=BERT_NORM_EPS)

    def forward(self, x: Tensor, source: KeysAndValues, mask: Tensor | None) -> Tensor:
        """Transform `x` `(B, N, L, D)`, where a sample's N answers share its `source`."""
        answers = x.flatten(0, 1)
        answers = self.own(answers, self.own.project_source(answers), is_causal=True)
        x = self.cross(answers.reshape(len(x), -1, x.shape[-1]), source, attn_mask=mask).view_as(x)
        return self.norm(x + self.drop(self.fc2(F.gelu(self.fc1(x)))))


@MODELS.register_module()
class VLCAnswerDecoder(BaseModule):
    """BERT with a causal mask and new cross-attention. It shares the encoder's vocabulary.

    Args:
        in_channels: The width of the backbone's hidden states.
        vocab_size: The number of rows in the word embedding table. The output layer shares its
            weights with this table.
        arch: The decoder's size. It takes the same values as the `arch` of `VLCEncoder`.
        max_length: The maximum number of tokens in an answer, [CLS] and [SEP] included.
        drop_rate: The probability of dropout on the embeddings and on each sublayer's output.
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
        sizes = resolve_arch(arch)
        self.max_length, self.pretrained = max_length, pretrained
        self.embed = TextEmbedding(
            vocab_size, max_length, sizes['width'], modality_after_norm=False, drop_rate=drop_rate
        )
        layers = [_DecoderLayer(in_channels, sizes, drop_rate) for _ in range(sizes['depth'])]
        self.layers: Any = nn.ModuleList(layers)
        self.transform = build_mlm_transform(sizes['width'])
        self.word_bias = nn.Parameter(torch.zeros(vocab_size))

    def init_weights(self) -> None:
        """Load the `pretrained` BERT, if it is set.

        Cross-attention weights that the checkpoint lacks keep their random initialization.

        Raises:
            InputError: If that BERT has another size or vocabulary, or no MLM head.
        """
        if self.pretrained is None or self._is_init:
            return
        weights, state = bert.convert(read_checkpoint(self.pretrained)), self.state_dict()
        if 'embed.positions' in weights:
            weights['embed.positions'] = weights['embed.positions'][: self.max_length]
        needed = [key for key in state if key in weights or '.cross.' not in key]
        mismatched = [k for k in needed if k not in weights or weights[k].shape != state[k].shape]
        mismatched += [k for k in weights if k.startswith('layers.') and k not in state]
        if mismatched:
            raise InputError(
                f'{self.pretrained} does not fit the decoder at {mismatched[0]}. Give a BERT with '
                "its MLM head, of the size in model.decoder.arch and with the encoder's vocabulary."
            )
        self.load_state_dict({key: weights[key] for key in needed}, strict=False)
        print_log(f'Decoder from {self.pretrained}: {len(needed)} tensors', logger='current')
        self._is_init = True

    def remember(self, states: Tensor, mask: Tensor | None) -> CrossAttentionCache:
        """Project the encoder's output to every layer's keys and values, for `forward`.

        Args:
            states: The encoder's hidden states `(B, S, in_channels)`.
            mask: Booleans `(B, S)`, false on padding, or None if there is no padding.
        """
        layers = [layer.cross.project_source(states) for layer in self.layers]
        return CrossAttentionCache(layers, mask)

    def forward(self, ids: Tensor, memory: CrossAttentionCache) -> Tensor:
        """Decode N answers, or beginnings of answers, for each sample.

        Args:
            ids: Token ids `(B, N, L)`.
            memory: The output of `remember` for the B samples.

        Returns:
            Hidden states `(B, N, L, D)`. Attention is causal, so a state does not depend on later
            tokens.
        """
        x = self.embed(ids.flatten(0, 1)).unflatten(0, ids.shape[:2])
        mask = None if memory.mask is None else memory.mask[:, None, None]
        for layer, source in zip(self.layers, memory.layers, strict=True):
            x = layer(x, source, mask)
        return x

    def next_logits(self, states: Tensor) -> Tensor:
        """Compute the next token's logits `(..., vocab_size)` from hidden states `(..., D)`."""
        return F.linear(self.transform(states), self.embed.words, self.word_bias)
