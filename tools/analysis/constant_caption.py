"""The best that one training caption can score when it is given to every test image."""

import argparse

from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.scores.coco import caption_scores
from vlc_mm.captioning.vocabulary import Words, caption_words
from vlc_mm.datasets import RetrievalDataset


def captions_in(file: str, split: list[str] | None) -> list[list[Words]]:
    data = RetrievalDataset(file, split=split, lazy_init=True)
    data.index = data.open_index()
    data.select_rows()
    return [[*map(caption_words, data.texts_of(index))] for index in range(len(data))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('train')
    parser.add_argument('test')
    args = parser.parse_args()
    candidates = {tuple(words) for own in captions_in(args.train, ['all']) for words in own}
    references = captions_in(args.test, None)
    cider, images = CiderD(references), len(references)
    best = max(
        sorted(candidates), key=lambda words: cider.score([words] * images, references).sum()
    )
    print(' '.join(best))
    for name, score in caption_scores([best] * images, references).items():
        print(f'{name:<8}{score:.4f}')


if __name__ == '__main__':
    main()
