"""CIDEr, BLEU and ROUGE-L as the COCO caption scorer computes them, without Java."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import or_
from statistics import fmean

from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.vocabulary import References, Words

_RECALL_WEIGHT = 1.2**2


def _count_ngrams(words: Words, order: int) -> Counter:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def compute_bleu(captions: Sequence[Words], references: References) -> list[float]:
    """Compute corpus-level BLEU-1 to BLEU-4.

    The brevity penalty compares each caption with the reference that is closest in length.
    """
    pairs = list(zip(captions, references, strict=True))
    closest = [min((abs(len(r) - len(c)), len(r)) for r in refs)[1] for c, refs in pairs]
    brevity_penalty = math.exp(min(0.0, 1 - sum(closest) / max(1, sum(map(len, captions)))))
    scores, product = [], 1.0
    for order in range(1, 5):
        total = matched = 0
        for caption, refs in pairs:
            counts = _count_ngrams(caption, order)
            total += counts.total()
            matched += (counts & reduce(or_, (_count_ngrams(r, order) for r in refs))).total()
        product *= (matched + 1e-15) / (total + 1e-9)  # The official smoothing.
        scores.append(brevity_penalty * product ** (1 / order))
    return scores


def _compute_lcs_length(first: Words, second: Words) -> int:
    """Return the length of the longest common subsequence."""
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for index, other in enumerate(second):
            row.append(above[index] + 1 if word == other else max(above[index + 1], row[-1]))
    return row[-1]


def compute_rouge_l(caption: Words, references: Sequence[Words]) -> float:
    """Compute one caption's ROUGE-L. Precision and recall each take their best reference."""
    common = [_compute_lcs_length(caption, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(caption)
    recall = max(n / len(r) for n, r in zip(common, references, strict=True) if n)
    return (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision)


def compute_caption_scores(captions: Sequence[Words], references: References) -> dict[str, float]:
    """Compute `CIDEr`, `Bleu_1` to `Bleu_4` and `ROUGE_L` over a whole test set.

    Args:
        captions: One tokenized caption for each image.
        references: The tokenized references of each image. CIDEr takes its document frequencies
            from them, so it is 0 for a single image.
    """
    return {
        'CIDEr': float(CiderD(references).score(captions, references).mean()),
        **{f'Bleu_{n}': score for n, score in enumerate(compute_bleu(captions, references), 1)},
        'ROUGE_L': fmean(map(compute_rouge_l, captions, references)),
    }
