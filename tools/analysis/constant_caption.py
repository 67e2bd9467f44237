"""Find the best score that one training caption gets when it is given to every test image.

A captioner that does not beat this baseline may be ignoring the image.
"""

import argparse

from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.scores.coco import compute_caption_scores
from vlc_mm.captioning.vocabulary import Words, split_caption
from vlc_mm.datasets import RetrievalDataset


def load_captions(file: str, split: list[str] | None) -> list[list[Words]]:
    """Return each image's captions, as lists of words, without reading the images."""
    data = RetrievalDataset(file, split=split, lazy_init=True)
    data.index = data.open_index()
    data.select_rows()
    return [[*map(split_caption, data.get_texts(index))] for index in range(len(data))]


def main() -> None:
    """Print the caption with the highest CIDEr-D, and its scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('train')
    parser.add_argument('test')
    args = parser.parse_args()
    candidates = {
        tuple(words) for captions in load_captions(args.train, ['all']) for words in captions
    }
    references = load_captions(args.test, None)
    cider, num_images = CiderD(references), len(references)
    best = max(
        sorted(candidates), key=lambda words: cider.score([words] * num_images, references).sum()
    )
    print(' '.join(best))
    for name, score in compute_caption_scores([best] * num_images, references).items():
        print(f'{name:<8}{score:.4f}')


if __name__ == '__main__':
    main()
