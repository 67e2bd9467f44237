"""How often the simple noun rules agree with a spaCy model.

Photos fall into two halves by their names. The rules are written on the first; the second is held
out.
"""

import argparse
import zlib
from pathlib import Path

from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.reading import load_records
from vlc_mm.datasets.annotations.text_files import read_json
from vlc_mm.text.nouns import Parse, load_parser


def texts_in(file: Path, held_out: bool) -> list[str]:
    if file.name.startswith('captions'):
        rows = [(str(row['image_id']), row['caption']) for row in read_json(file)['annotations']]
    else:
        rows = [(r.image, r.text) for r in load_records(AnnotationSource(Path(file)), 'grounding')]
    return [text for photo, text in rows if zlib.crc32(photo.encode()) % 2 == held_out]


def agreement(ours: list[Parse], theirs: list[Parse]) -> dict[str, float]:
    pairs = list(zip(ours, theirs, strict=True))
    headed = [(a, b) for a, b in pairs if b.head]
    shared = sum(len(set(a.nouns) & set(b.nouns)) for a, b in pairs)
    return {
        'same chunk count': sum(len(a.chunks) == len(b.chunks) for a, b in pairs) / len(pairs),
        'same head': sum(a.head == b.head for a, b in pairs) / len(pairs),
        'spaCy finds a head': len(headed) / len(pairs),
        'same head, of those': sum(a.head == b.head for a, b in headed) / len(headed),
        'F1 of nouns': 2 * shared / sum(len(a.nouns) + len(b.nouns) for a, b in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('files', nargs='+', type=Path, help="expressions, or COCO's captions*.json")
    parser.add_argument('--parser', default='en_core_web_sm', help='a spaCy model, or its folder')
    parser.add_argument('--half', choices=['held-out', 'tuning'], default='held-out')
    args = parser.parse_args()
    rules, model = load_parser('rules'), load_parser(args.parser)
    for file in args.files:
        texts = texts_in(file, args.half == 'held-out')
        print(f'{file.name}: {len(texts)} texts, against {model.name}')
        for name, share in agreement(rules.parse(texts), model.parse(texts)).items():
            print(f'  {name:<22}{share:.3f}')


if __name__ == '__main__':
    main()
