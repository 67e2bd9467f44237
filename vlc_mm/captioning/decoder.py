"""The top-down attention decoder of Anderson et al. (2018)."""

from typing import cast

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.captioning.generation import State, Step
from vlc_mm.captioning.vocabulary import END_ID, UNKNOWN_ID


def _advance(cell: nn.LSTMCell, inputs: list[Tensor], state: State) -> tuple[Tensor, ...]:
    joined = torch.cat(inputs, dim=2)
    after = cell(joined.flatten(0, 1), state and tuple(part.flatten(0, 1) for part in state))
    return tuple(part.unflatten(0, joined.shape[:2]) for part in after)


@MODELS.register_module()
class TopDownDecoder(nn.Module):
    """One LSTM chooses where to look, and a second writes.

    Args:
        width: The size of the words, the projected features, the attention and both LSTMs.
        centre_features: Subtract the training images' mean feature, and put a LayerNorm in place
            of the ReLU after the projection. Otherwise what all images share can swamp the LSTMs'
            gates, and a short run learns to ignore the image. `CaptioningHook` sets the mean.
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
        """Whether features are centred, and their mean has not been set or loaded."""
        return self.feature_mean is not None and not self.feature_mean.any()

    def set_feature_mean(self, features: Tensor) -> None:
        """Take the mean from the `features` `(B, P, C)` of some training images."""
        mean = F.layer_norm(features, features.shape[2:]).mean(dim=(0, 1))
        cast(Tensor, self.feature_mean).copy_(mean)

    def _project(self, features: Tensor) -> Tensor:
        features = F.layer_norm(features, features.shape[2:])
        if self.feature_mean is None:
            return self.values(features).relu()
        values = self.values(features - self.feature_mean)
        return F.layer_norm(values, values.shape[2:])

    def reading(self, features: Tensor, tokens_in_use: int, writing: bool = True) -> Step:
        """The step for `features` `(B, P, C)`, which all of an image's captions share.

        In `writing`, the unknown word and an empty caption are impossible.
        """
        values = self.drop(self._project(features))
        keys, whole = self.keys(values)[:, None], values.mean(dim=1, keepdim=True)
        weight, bias = self.output.weight[:tokens_in_use], self.output.bias[:tokens_in_use]

        def step(tokens: Tensor, state: State) -> tuple[Tensor, tuple[Tensor, ...]]:
            word = self.drop(self.words(tokens))
            last = state[2] if state else torch.zeros_like(word)
            inputs = [last, whole.expand_as(word), word]
            looking = _advance(self.attention_lstm, inputs, state and state[:2])
            scores = self.attend((keys + self.query(looking[0])[:, :, None]).tanh())[..., 0]
            seen = scores.softmax(dim=2).to(values.dtype) @ values
            saying = _advance(self.language_lstm, [seen, looking[0]], state and state[2:])
            logits = F.linear(self.drop(saying[0]), weight, bias)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            if writing:
                logits[..., UNKNOWN_ID] = -torch.inf
                if state is None:
                    logits[..., END_ID] = -torch.inf
            return logits.log_softmax(dim=2), (*looking, *saying)

        return step
