"""Times the CIDEr-D reward beside pycocoevalcap's scorer, on training batches of real captions.

Both get the same words and document frequencies. Each image has a sampled and a greedy caption,
for which its neighbours' captions and its own stand in.
"""

import argparse
import sys
import time
from collections import Counter
from random import Random
from statistics import median, quantiles

import numpy as np
from pycocoevalcap.cider import cider_scorer

from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.vocabulary import split_with_end
from vlc_mm.datasets import RetrievalDataset


class _PairsOfACorpus(list):
    """The scorer takes the number of documents from the length of its references."""

    documents = 0

    def __len__(self) -> int:
        return self.documents


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('captions', help='a caption file in any layout; no image is read')
    parser.add_argument('--batch', type=int, default=64)
    parser.add_argument('--rounds', type=int, default=30)
    args = parser.parse_args()
    data = RetrievalDataset(args.captions, split='all', lazy_init=True)
    data.index = data.open_index()
    data.select_rows()
    corpus = [split_with_end(data.texts_of(i)) for i in range(len(data))]
    texts = [[*map(' '.join, own)] for own in corpus]
    cooked = ({ngram for text in own for ngram in cider_scorer.precook(text)} for own in texts)
    frequencies, ours = Counter(ngram for own in cooked for ngram in own), CiderD(corpus)

    random, seconds, gap = Random(0), [], 0.0
    for _ in range(args.rounds):
        images = random.sample(range(len(corpus)), args.batch)
        captions = [random.choice(corpus[i - shift]) for i in images for shift in (1, 0)]
        owners, joined = np.arange(len(captions)) // 2, [*map(' '.join, captions)]
        start = time.process_time()
        fast = ours.score(captions, [corpus[i] for i in images], owners.tolist())
        middle = time.process_time()
        scorer = cider_scorer.CiderScorer()
        for caption, owner in zip(joined, owners, strict=True):
            scorer.cook_append(caption, texts[images[owner]])
        scorer.crefs, scorer.document_frequency = _PairsOfACorpus(scorer.crefs), frequencies
        scorer.crefs.documents = len(corpus)
        plain = scorer.compute_cider()
        seconds.append((middle - start, time.process_time() - middle))
        gap = max(gap, np.abs(fast - plain).max())
    low, ratio, high = quantiles([theirs / own for own, theirs in seconds])
    own, theirs = (1000 * median(column) for column in zip(*seconds, strict=True))
    print(f'{len(corpus)} images, {2 * args.batch} captions a batch: {own:.1f} and {theirs:.1f} ms')
    print(f'ratio {ratio:.1f} (quartiles {low:.1f} to {high:.1f}), greatest difference {gap:.1e}')
    return int(ratio < 10 or gap > 1e-9)


if __name__ == '__main__':
    sys.exit(main())
