"""Masks as functions of uniform noise, so that the caller decides what is random and what fixed."""

import torch
from torch import Tensor


def split_patches(noise: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """Indices of the visible and of the hidden patches, given `noise` `(B, P)`."""
    patches = noise.shape[1]
    visible = max(1, int(patches * (1 - ratio) + 1e-6))
    order = noise.argsort(dim=1)
    return order[:, :visible], order[:, visible:]


def choose_tokens(noise: Tensor, word_ids: Tensor, ratio: float, whole_word: bool) -> Tensor:
    """Choose each token, or each word with all its pieces, with probability `ratio`.

    Args:
        noise: `(B, T)` or wider.
        word_ids: `(B, T)`, each token's word, and -1 for special tokens and padding.
    """
    draws = noise.gather(1, word_ids.clamp(min=0)) if whole_word else noise[:, : word_ids.shape[1]]
    return (draws < ratio) & (word_ids >= 0)


def corrupt_tokens(
    ids: Tensor, chosen: Tensor, noise: Tensor, mask_id: int, vocab_size: int, mask_share: float
) -> Tensor:
    """Replace `mask_share` of the chosen tokens by [MASK], and half of the rest at random."""
    noise = noise[:, : ids.shape[1]]
    random_share = (1 - mask_share) / 2
    masked = torch.where(chosen & (noise < mask_share), mask_id, ids)
    if random_share == 0:
        return masked
    within = (noise - mask_share) / random_share
    random_ids = (within * vocab_size).long().clamp(0, vocab_size - 1)
    return torch.where(chosen & (within >= 0) & (within < 1), random_ids, masked)


def true_positions(mask: Tensor) -> Tensor:
    """Each row's true columns in order, `(B, most in a row)`, padded with false columns."""
    most = int(mask.sum(dim=1).max())
    return mask.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
