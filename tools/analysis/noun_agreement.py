"""Measure how often the simple noun rules agree with a spaCy model.

A hash of the photos' names splits them into two halves. The rules were tuned on one, and the other
is held out.
"""

import argparse
import zlib
from pathlib import Path

from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.reading import load_records
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.text.nouns import Parse, load_parser


def load_texts(file: Path, held_out: bool) -> list[str]:
    """Return the captions or expressions of one half of a file's photos."""
    if file.name.startswith('captions'):
        rows = [(str(row['image_id']), row['caption']) for row in read_json(file)['annotations']]
    else:
        rows = [(r.image, r.text) for r in load_records(AnnotationSource(Path(file)), 'grounding')]
    return [text for photo, text in rows if zlib.crc32(photo.encode()) % 2 == held_out]


def measure_agreement(by_rules: list[Parse], by_spacy: list[Parse]) -> dict[str, float]:
    """Compare two parses of the same texts, and return each measure as a fraction."""
    pairs = list(zip(by_rules, by_spacy, strict=True))
    with_head = [(a, b) for a, b in pairs if b.head]
    common_nouns = sum(len(set(a.nouns) & set(b.nouns)) for a, b in pairs)
    return {
        'same chunk count': sum(len(a.chunks) == len(b.chunks) for a, b in pairs) / len(pairs),
        'same head': sum(a.head == b.head for a, b in pairs) / len(pairs),
        'spaCy finds a head': len(with_head) / len(pairs),
        'same head, of those': sum(a.head == b.head for a, b in with_head) / len(with_head),
        'F1 of nouns': 2 * common_nouns / sum(len(a.nouns) + len(b.nouns) for a, b in pairs),
    }


def main() -> None:
    """Print the agreement on each file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('files', nargs='+', type=Path, help="expressions, or COCO's captions*.json")
    parser.add_argument('--parser', default='en_core_web_sm', help='a spaCy model, or its folder')
    parser.add_argument('--half', choices=['held-out', 'tuning'], default='held-out')
    args = parser.parse_args()
    rules, model = load_parser('rules'), load_parser(args.parser)
    for file in args.files:
        texts = load_texts(file, args.half == 'held-out')
        print(f'{file.name}: {len(texts)} texts, against {model.name}')
        for name, fraction in measure_agreement(rules.parse(texts), model.parse(texts)).items():
            print(f'  {name:<22}{fraction:.3f}')


if __name__ == '__main__':
    main()
