"""CIDEr, BLEU and ROUGE-L as the COCO caption scorer computes them, without Java."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import or_
from statistics import fmean

from vlc_mm.captioning.scores.cider import CiderD, Words

_RECALL_WEIGHT = 1.2**2


def _ngrams(words: Words, order: int) -> Counter:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def bleu(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[float]:
    """BLEU-1 to 4 of the whole corpus. Brevity is judged by each nearest reference's length."""
    pairs = [*zip(captions, references, strict=True)]
    wanted = sum(min((abs(len(r) - len(c)), len(r)) for r in own)[1] for c, own in pairs)
    brevity = math.exp(min(0.0, 1 - wanted / max(1, sum(map(len, captions)))))
    scores, product = [], 1.0
    for order in range(1, 5):
        said = right = 0
        for caption, own in pairs:
            counts = _ngrams(caption, order)
            said += counts.total()
            right += (counts & reduce(or_, (_ngrams(r, order) for r in own))).total()
        product *= (right + 1e-15) / (said + 1e-9)  # The official smoothing.
        scores.append(brevity * product ** (1 / order))
    return scores


def _longest_common(first: Words, second: Words) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(above[place + 1], row[-1]))
    return row[-1]


def rouge_l(caption: Words, references: Sequence[Words]) -> float:
    """The best precision and the best recall may come from different references."""
    common = [_longest_common(caption, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(caption)
    recall = max(n / len(r) for n, r in zip(common, references, strict=True) if n)
    return (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision)


def caption_scores(
    captions: Sequence[Words], references: Sequence[Sequence[Words]]
) -> dict[str, float]:
    """CIDEr's document frequencies are those of `references`, so one image alone scores 0."""
    return {
        'CIDEr': float(CiderD(references).score(captions, references).mean()),
        **{f'Bleu_{n}': score for n, score in enumerate(bleu(captions, references), 1)},
        'ROUGE_L': fmean(map(rouge_l, captions, references)),
    }
