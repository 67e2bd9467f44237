"""The caption decoder: two LSTMs with top-down attention (Anderson et al., 2018)."""

from typing import cast

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.captioning.generation import State, Step
from vlc_mm.captioning.vocabulary import END_ID, UNKNOWN_ID


def _run_lstm(cell: nn.LSTMCell, inputs: list[Tensor], state: State) -> tuple[Tensor, ...]:
    """Run `cell` once on the concatenated `inputs`, and return `(h, c)`, each `(B, N, width)`."""
    joined = torch.cat(inputs, dim=2)
    rows, state = joined.flatten(0, 1), state and tuple(part.flatten(0, 1) for part in state)
    if rows.is_cuda:  # In older versions of torch, CUDA's fused cell has no bfloat16.
        with torch.autocast('cuda', enabled=False):
            outputs = cell(rows.to(cell.weight_ih.dtype), state)
    else:
        outputs = cell(rows, state)
    return tuple(part.unflatten(0, joined.shape[:2]) for part in outputs)


@MODELS.register_module()
class TopDownDecoder(nn.Module):
    """An attention LSTM that attends to the image, and a language LSTM that predicts the word.

    It has no `forward`. `make_step` returns a function that decodes one token at a time.

    Args:
        in_channels: The channels C of the image features. The captioner sets it.
        vocab_size: The rows of the embedding table and the output layer. The captioner sets it.
        width: The size of the word embeddings, the projected features, the attention and both
            LSTMs.
        drop_rate: The dropout on the projected features, the word embeddings and the language
            LSTM's output.
        centre_features: Subtract the training images' mean feature, and put a LayerNorm in place
            of the ReLU after the projection. A CNN's features have a large component that is
            common to all images. That component can saturate the LSTM gates, so that every image
            gets the same caption. `CaptioningHook` computes the mean.
    """

    feature_mean: Tensor | None

    def __init__(
        self,
        in_channels: int,
        vocab_size: int,
        width: int = 512,
        drop_rate: float = 0.5,
        centre_features: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer('feature_mean', torch.zeros(in_channels) if centre_features else None)
        self.words = nn.Embedding(vocab_size, width)
        self.values = nn.Linear(in_channels, width)
        self.keys = nn.Linear(width, width)
        self.query = nn.Linear(width, width, bias=False)
        self.attend = nn.Linear(width, 1, bias=False)
        self.attention_lstm = nn.LSTMCell(3 * width, width)
        self.language_lstm = nn.LSTMCell(2 * width, width)
        self.output = nn.Linear(width, vocab_size)
        self.drop = nn.Dropout(drop_rate)

    @property
    def needs_feature_mean(self) -> bool:
        """Whether features are centred, but their mean has not yet been set or loaded."""
        return self.feature_mean is not None and not self.feature_mean.any()

    def set_feature_mean(self, features: Tensor) -> None:
        """Compute and store the mean of the `features` `(B, P, C)` of some training images."""
        mean = F.layer_norm(features, features.shape[2:]).mean(dim=(0, 1))
        cast(Tensor, self.feature_mean).copy_(mean)

    def _project(self, features: Tensor) -> Tensor:
        features = F.layer_norm(features, features.shape[2:])
        if self.feature_mean is None:
            return self.values(features).relu()
        values = self.values(features - self.feature_mean)
        return F.layer_norm(values, values.shape[2:])

    def make_step(self, features: Tensor, num_tokens: int, generating: bool = True) -> Step:
        """Project the image features once, and return a function that decodes one token.

        Args:
            features: Image features `(B, P, C)`, which all N captions of an image share.
            num_tokens: The size of the vocabulary in use, at most `vocab_size`.
            generating: Whether to forbid the unknown-word token and an empty caption. Pass False to
                score reference captions.

        Returns:
            A `generation.Step`. Its state is `(h, c)` of the attention LSTM, followed by `(h, c)`
            of the language LSTM.
        """
        values = self.drop(self._project(features))
        keys = self.keys(values)[:, None]
        pooled = values.mean(dim=1, keepdim=True)
        weight, bias = self.output.weight[:num_tokens], self.output.bias[:num_tokens]

        def step(tokens: Tensor, state: State) -> tuple[Tensor, tuple[Tensor, ...]]:
            word = self.drop(self.words(tokens))
            previous_h = state[2] if state else torch.zeros_like(word)
            inputs = [previous_h, pooled.expand_as(word), word]
            att_h, att_c = _run_lstm(self.attention_lstm, inputs, state and state[:2])
            scores = self.attend((keys + self.query(att_h)[:, :, None]).tanh())[..., 0]
            context = scores.softmax(dim=2).to(values.dtype) @ values
            lang_h, lang_c = _run_lstm(self.language_lstm, [context, att_h], state and state[2:])
            logits = F.linear(self.drop(lang_h), weight, bias)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            if generating:
                logits[..., UNKNOWN_ID] = -torch.inf
                if state is None:
                    logits[..., END_ID] = -torch.inf
            return logits.log_softmax(dim=2), (att_h, att_c, lang_h, lang_c)

        return step

    def reading(self, features: Tensor, tokens_in_use: int, writing: bool = True) -> Step:
        """Call `make_step`. This alias is kept for backward compatibility."""
        return self.make_step(features, tokens_in_use, writing)
