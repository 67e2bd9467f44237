"""The random choices of one pretraining step, all made on the host."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from mmpretrain.structures import DataSample
from torch import Tensor


@dataclass(frozen=True)
class Noise:
    """Uniform draws, one row a sample. Masks and swaps are functions of these alone.

    Attributes:
        swap: `(B,)` decides which pairs are mismatched.
        partner: `(B,)` picks a caption from the batch where the data set offers no false one.
        choice, replacement: `(B, max_text_length)`, which tokens are masked and how.
        patches, matching_patches: `(B, P)`, which patches each of the two passes hides.
    """

    swap: Tensor
    partner: Tensor
    choice: Tensor
    replacement: Tensor
    patches: Tensor
    matching_patches: Tensor

    @classmethod
    def draw(cls, samples: Sequence[DataSample], tokens: int, patches: int, fixed: bool) -> 'Noise':
        """A sample's draws follow from its `seed` or, with `fixed`, from its index.

        They then depend on neither its batch nor its rank, nor, for the tokens, on `patches`.
        """
        sizes = [1, 1, tokens, tokens, patches, patches]
        if fixed or 'seed' in samples[0]:
            key = 'sample_idx' if fixed else 'seed'
            seeds = [sample.get(key, row) for row, sample in enumerate(samples)]
            rows = [np.random.default_rng(seed).random(sum(sizes), np.float32) for seed in seeds]
            draws = torch.from_numpy(np.stack(rows))
        else:
            draws = torch.rand(len(samples), sum(sizes))
        swap, partner, *rest = draws.split(sizes, dim=1)
        return cls(swap[:, 0], partner[:, 0], *rest)


def false_texts_in_batch(sample: DataSample, batch: Sequence[DataSample]) -> list[str]:
    """The texts of `batch`, in order, that it does not also give for this sample's image."""
    image = sample.get('img_path')
    own = {
        other.text
        for other in batch
        if other is sample or (image and other.get('img_path') == image)
    }
    return [other.text for other in batch if other.text not in own]


def rows_of_false_texts(batch: Sequence[DataSample], count: int) -> tuple[Tensor, Tensor]:
    """The (image, text) rows of false pairs: each image with the next `count` false captions."""
    pairs = []
    for row, sample in enumerate(batch):
        false = set(false_texts_in_batch(sample, batch))
        later = [*range(row + 1, len(batch)), *range(row)]
        pairs += [(row, other) for other in later if batch[other].text in false][:count]
    if len(pairs) < count * len(batch):
        warnings.warn(
            f'A batch holds too few different images to give each {count} false caption(s). Raise '
            'train_dataloader.batch_size, or lower model.negatives.',
            stacklevel=1,
        )
    image_rows, text_rows = torch.tensor(pairs, dtype=torch.long).view(-1, 2).unbind(1)
    return image_rows, text_rows


def _false_text(sample: DataSample, batch: Sequence[DataSample], draw: float) -> str | None:
    if 'false_text' in sample:
        return sample.false_text
    others = false_texts_in_batch(sample, batch)
    if not others:
        warnings.warn(
            'An ITM pair stays matched, because its batch holds no other image. Pack `false_text` '
            'from ImageCaptionDataset, or raise the batch size.',
            stacklevel=1,
        )
    return others[int(draw * len(others))] if others else None


def swap_texts(samples: Sequence[DataSample], noise: Noise, ratio: float) -> tuple[list, Tensor]:
    """Each image's text for ITM, and booleans `(B,)` that mark the pairs left matched.

    Swapping the caption gives the same pairs as swapping the image, without a second decode.
    """
    draws = zip(samples, noise.swap.tolist(), noise.partner.tolist(), strict=True)
    false = [_false_text(s, samples, pick) if swap < ratio else None for s, swap, pick in draws]
    texts = [text or sample.text for text, sample in zip(false, samples, strict=True)]
    return texts, torch.tensor([not text for text in false])
