"""Time our CIDEr-D reward against pycocoevalcap's scorer, on training batches of real captions.

Both get the same words and document frequencies. Training scores a sampled and a greedy caption
for each image; here they are a caption of the previous image and one of its own.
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


class _ReferenceList(list):
    """A list that reports the corpus's size, which the scorer takes from `len(references)`."""

    num_documents = 0

    def __len__(self) -> int:
        return self.num_documents


def main() -> int:
    """Print the times, and return 1 if ours is less than 10 times as fast or its scores differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('captions', help='a caption file in any layout; no image is read')
    parser.add_argument('--batch', type=int, default=64)
    parser.add_argument('--rounds', type=int, default=30)
    args = parser.parse_args()
    data = RetrievalDataset(args.captions, split='all', lazy_init=True)
    data.index = data.open_index()
    data.select_rows()
    corpus = [split_with_end(data.get_texts(i)) for i in range(len(data))]
    texts = [[' '.join(words) for words in captions] for captions in corpus]
    frequencies: Counter[tuple] = Counter()
    for image_texts in texts:
        frequencies.update({ngram for text in image_texts for ngram in cider_scorer.precook(text)})
    cider = CiderD(corpus)

    random = Random(0)
    seconds, max_difference = [], 0.0
    for _ in range(args.rounds):
        images = random.sample(range(len(corpus)), args.batch)
        captions = [random.choice(corpus[i - shift]) for i in images for shift in (1, 0)]
        image_indices = np.arange(len(captions)) // 2
        joined = [' '.join(words) for words in captions]
        start = time.process_time()
        actual = cider.score(captions, [corpus[i] for i in images], image_indices.tolist())
        middle = time.process_time()
        scorer = cider_scorer.CiderScorer()
        for caption, index in zip(joined, image_indices, strict=True):
            scorer.cook_append(caption, texts[images[index]])
        scorer.crefs, scorer.document_frequency = _ReferenceList(scorer.crefs), frequencies
        scorer.crefs.num_documents = len(corpus)
        expected = scorer.compute_cider()
        seconds.append((middle - start, time.process_time() - middle))
        max_difference = max(max_difference, np.abs(actual - expected).max())
    low, ratio, high = quantiles([baseline / ours for ours, baseline in seconds])
    ours, baseline = (1000 * median(column) for column in zip(*seconds, strict=True))
    print(f'{len(corpus)} images, {2 * args.batch} captions a batch')
    print(f'ours {ours:.1f} ms, pycocoevalcap {baseline:.1f} ms')
    print(f'ratio {ratio:.1f} (quartiles {low:.1f} to {high:.1f})')
    print(f'greatest difference {max_difference:.1e}')
    return int(ratio < 10 or max_difference > 1e-9)


if __name__ == '__main__':
    sys.exit(main())
