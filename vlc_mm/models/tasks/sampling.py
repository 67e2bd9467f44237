"""The random choices of pretraining and retrieval: noise for the masks, and negative captions.

A negative is a caption that does not describe the image. Datasets supply negatives in the sample
fields `false_text` and `false_texts`; otherwise they come from the batch. All of this runs on the
CPU, so that a training step never waits for the device.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmpretrain.structures import DataSample
from torch import Tensor


class PretrainingNoise(NamedTuple):
    """Uniform noise in 0..1 that decides all the masks and swaps of a batch of B samples.

    Attributes:
        swap: `(B,)`, which pairs get a negative caption for ITM.
        partner: `(B,)`, which of the batch's captions that is, if the sample supplies none.
        choice: `(B, T)`, which tokens MLM predicts.
        replacement: `(B, T)`, what replaces those tokens in the input.
        patches: `(B, P)`, which patches the masked pass hides.
        matching_patches: `(B, P)`, which patches the ITM pass hides.
    """

    swap: Tensor
    partner: Tensor
    choice: Tensor
    replacement: Tensor
    patches: Tensor
    matching_patches: Tensor

    @classmethod
    def draw(
        cls, samples: Sequence[DataSample], tokens: int, patches: int, fixed: bool
    ) -> 'PretrainingNoise':
        """Draw the noise for a batch.

        A sample's noise comes from its `seed`, and so depends on neither its batch nor its rank.
        Its noise for the tokens does not depend on `patches` either. Without seeds, torch's global
        generator is used.

        Args:
            samples: The batch.
            tokens: T, the maximum number of tokens in a text.
            patches: P, the number of patches in an image.
            fixed: Use `sample_idx` as the seed, so that every validation has the same masks.
        """
        sizes = [1, 1, tokens, tokens, patches, patches]
        if fixed or 'seed' in samples[0]:
            key = 'sample_idx' if fixed else 'seed'
            seeds = [sample.get(key, row) for row, sample in enumerate(samples)]
            rows = [np.random.default_rng(seed).random(sum(sizes), np.float32) for seed in seeds]
            noise = torch.from_numpy(np.stack(rows))
        else:
            noise = torch.rand(len(samples), sum(sizes))
        swap, partner, *masks = noise.split(sizes, dim=1)
        return cls(swap[:, 0], partner[:, 0], *masks)


def identify_pairs(samples: Sequence[DataSample]) -> list[tuple[str, str]]:
    """Return the `pairs` for `VLCContrastiveHead.loss`: each image's path, and its caption."""
    return [(sample.get('img_path', sample.text), sample.text) for sample in samples]


def find_negatives(sample: DataSample, batch: Sequence[DataSample]) -> list[str]:
    """Return the captions of `batch`, in order, except those it pairs with `sample`'s image."""
    path = sample.get('img_path')
    same_image = [s for s in batch if s is sample or (path and s.get('img_path') == path)]
    positives = {other.text for other in same_image}
    return [other.text for other in batch if other.text not in positives]


def pair_with_negatives(batch: Sequence[DataSample], count: int) -> Tensor:
    """Pair each image with the next `count` negatives in its batch, wrapping around at the end.

    Returns:
        Indices `(2, N)` into the batch: the image of each pair, and its caption. N is less than
        `count * len(batch)`, with a warning, if the batch has too few negatives.
    """
    pairs = []
    for row, sample in enumerate(batch):
        negatives = set(find_negatives(sample, batch))
        following = [*range(row + 1, len(batch)), *range(row)]
        pairs += [(row, other) for other in following if batch[other].text in negatives][:count]
    if len(pairs) < count * len(batch):
        warnings.warn(
            f'A batch holds too few different images to give each {count} negative caption(s). '
            'Raise train_dataloader.batch_size, or lower model.negatives.',
            stacklevel=1,
        )
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2).T


def _pick_negative(sample: DataSample, batch: Sequence[DataSample], noise: float) -> str | None:
    if 'false_text' in sample:
        return sample.false_text
    if negatives := find_negatives(sample, batch):
        return negatives[int(noise * len(negatives))]
    warnings.warn(
        'An ITM pair stays matched, because its batch holds no other image. Pack `false_text` '
        'from ImageCaptionDataset, or raise the batch size.',
        stacklevel=1,
    )
    return None


def swap_texts(
    samples: Sequence[DataSample], noise: PretrainingNoise, ratio: float
) -> tuple[list, Tensor]:
    """Replace each caption by a negative with probability `ratio`, for ITM.

    The paper swaps the image. Swapping the caption gives the same pairs, with no image to decode.

    Returns:
        Each image's text, and booleans `(B,)` that are true where it is the original caption.
    """
    texts, matched = [], []
    for sample, swap, partner in zip(samples, noise.swap, noise.partner, strict=True):
        negative = _pick_negative(sample, samples, float(partner)) if float(swap) < ratio else None
        texts.append(negative or sample.text)
        matched.append(not negative)
    return texts, torch.tensor(matched)
