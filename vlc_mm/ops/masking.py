"""Masking of patches and tokens for pretraining.

Nothing here draws random numbers. Each function takes uniform noise in 0..1, so the caller decides
whether the masks are fresh, as in training, or fixed, as in validation.
"""

import torch
from torch import Tensor


def split_patches(noise: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """Split each image's patches into visible and hidden ones, as MAE does.

    Args:
        noise: `(B, P)`. The patches with the lowest values stay visible.
        ratio: The fraction of patches to hide. At least one stays visible.

    Returns:
        The indices `(B, V)` of the visible patches, and those `(B, P - V)` of the hidden ones.
    """
    num_visible = max(1, int(noise.shape[1] * (1 - ratio) + 1e-6))
    order = noise.argsort(dim=1)
    return order[:, :num_visible], order[:, num_visible:]


def choose_tokens(noise: Tensor, word_ids: Tensor, ratio: float, whole_word: bool) -> Tensor:
    """Choose the tokens that masked language modelling must predict.

    Args:
        noise: `(B, T)` or wider.
        word_ids: `(B, T)`, the index of each token's word, or -1 for special tokens and padding.
        ratio: The probability that a token is chosen.
        whole_word: Choose words, each with all of its tokens.

    Returns:
        Booleans `(B, T)`. Special tokens and padding are never chosen.
    """
    draws = noise.gather(1, word_ids.clamp(min=0)) if whole_word else noise[:, : word_ids.shape[1]]
    return (draws < ratio) & (word_ids >= 0)


def corrupt_tokens(
    ids: Tensor, chosen: Tensor, noise: Tensor, mask_id: int, vocab_size: int, mask_share: float
) -> Tensor:
    """Return a copy of `ids` in which the chosen tokens are masked, replaced or kept.

    Args:
        ids: Token ids `(B, T)`.
        chosen: Booleans `(B, T)`, from `choose_tokens`.
        noise: `(B, T)` or wider.
        mask_id: The id of [MASK].
        vocab_size: Random replacements are ids below this.
        mask_share: The fraction of the chosen tokens that become [MASK]. Half of the rest become
            random tokens, and half stay as they are.
    """
    noise = noise[:, : ids.shape[1]]
    random_fraction = (1 - mask_share) / 2
    masked = torch.where(chosen & (noise < mask_share), mask_id, ids)
    if random_fraction == 0:
        return masked
    # On the tokens to replace, this is uniform in 0..1 again, so it can pick the new id too.
    rescaled = (noise - mask_share) / random_fraction
    random_ids = (rescaled * vocab_size).long().clamp(0, vocab_size - 1)
    return torch.where(chosen & (rescaled >= 0) & (rescaled < 1), random_ids, masked)


def find_true_columns(mask: Tensor) -> Tensor:
    """Return the column indices at which each row of the booleans `mask` `(B, T)` is true.

    Returns:
        Indices `(B, R)`, where R is the greatest number of true entries in a row. A row lists its
        true columns in order, and is padded with the indices of false ones.
    """
    max_count = int(mask.sum(dim=1).max())
    return mask.byte().argsort(dim=1, descending=True, stable=True)[:, :max_count]
