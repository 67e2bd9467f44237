"""The settings of the 'reinforce' stage's reward, and the REINFORCE loss with its baseline."""

from dataclasses import dataclass

from torch import Tensor

from vlc_mm.errors import InputError


@dataclass(frozen=True)
class Reward:
    """The options under `model.reward`. `SelfRetrievalCaptioner` computes the rewards themselves.

    Attributes:
        alpha: The weight of the retrieval reward, which is added to a labeled image's CIDEr-D.
        pool_size: The number of images, labeled or not, from which a caption must retrieve its
            own.
        samples: The number of captions sampled per image.
        baseline: What is subtracted from a sampled caption's reward: 'greedy' for the reward of
            the greedy caption, or 'others' for the mean reward of the image's other samples.
    """

    alpha: float = 1.0
    pool_size: int = 64
    samples: int = 1
    baseline: str = 'greedy'

    def __post_init__(self) -> None:
        if self.baseline not in ('greedy', 'others'):
            raise InputError(f"reward.baseline is {self.baseline!r}. Use 'greedy' or 'others'.")
        minimum = 2 if self.baseline == 'others' else 1
        if self.samples < minimum:
            raise InputError(f'reward.samples is {self.samples}. This baseline needs {minimum}.')
        if self.pool_size < 2:
            raise InputError(f'reward.pool_size is {self.pool_size}. Give 2 or more.')

    def compute_loss(self, rewards: Tensor, log_probs: Tensor) -> Tensor:
        """Compute the REINFORCE loss, the mean of `-(reward - baseline) * log_prob`.

        Args:
            rewards: The rewards `(B, N)` of each image's N sampled captions. With the greedy
                baseline it is `(B, N + 1)`, and the last column is the greedy caption's reward.
            log_probs: The log-probabilities `(B, N)` of the sampled captions.
        """
        if self.baseline == 'greedy':
            rewards, baseline = rewards[:, :-1], rewards[:, -1:]
        else:
            baseline = (rewards.sum(dim=1, keepdim=True) - rewards) / (self.samples - 1)
        return -((rewards - baseline) * log_probs).mean()
