"""The reward of a written caption, and REINFORCE's estimate of its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlc_mm.captioning.negatives import hinges
from vlc_mm.errors import InputError


@dataclass(frozen=True)
class Distractors:
    """Images that compete for captions, each with those of its own `pools` number.

    Attributes:
        embeddings: `(M, D)`.
        photos: `(M,)`, equal for the copies of one image, which never compete.
    """

    embeddings: Tensor
    photos: Tensor
    pools: Tensor

    @classmethod
    def of(cls, embeddings: Tensor, names: Sequence, pool_size: int | None = None) -> 'Distractors':
        numbers = {name: number for number, name in enumerate(names)}
        photos = torch.tensor([numbers[name] for name in names], device=embeddings.device)
        pools = torch.arange(len(names), device=embeddings.device) // (pool_size or len(names))
        return cls(embeddings, photos, pools)

    def hinges(self, captions: Tensor, rows: Tensor, margin: float) -> Tensor:
        """`(N, M)` for embedded `captions` `(N, D)` of the images at `rows` `(N,)`."""
        rivals = (self.pools[rows, None] == self.pools) & (self.photos[rows, None] != self.photos)
        with torch.autocast(captions.device.type, enabled=False):
            return hinges(captions @ self.embeddings.T, rows, rivals, margin)


@dataclass(frozen=True)
class Reward:
    """CIDEr-D for a labelled image, plus `alpha` times the negative retrieval loss.

    Attributes:
        pool_size: The images, labelled or not, among which a caption must find its own.
        samples: The captions drawn for each image.
        baseline: 'greedy' for the greedy caption's reward, or 'others' for the mean of the image's
            other samples.
    """

    alpha: float = 1.0
    pool_size: int = 64
    samples: int = 1
    baseline: str = 'greedy'

    def __post_init__(self) -> None:
        if self.baseline not in ('greedy', 'others'):
            raise InputError(f"reward.baseline is {self.baseline!r}. Use 'greedy' or 'others'.")
        if self.samples < (fewest := 1 + (self.baseline == 'others')):
            raise InputError(f'reward.samples is {self.samples}. This baseline needs {fewest}.')
        if self.pool_size < 2:
            raise InputError(f'reward.pool_size is {self.pool_size}. Give 2 or more.')

    def loss(self, rewards: Tensor, log_probabilities: Tensor) -> Tensor:
        """From the samples' `(B, N)`. The greedy caption's reward is a last column of `rewards`."""
        if self.baseline == 'greedy':
            rewards, baseline = rewards[:, :-1], rewards[:, -1:]
        else:
            baseline = (rewards.sum(dim=1, keepdim=True) - rewards) / (self.samples - 1)
        return -((rewards - baseline) * log_probabilities).mean()
