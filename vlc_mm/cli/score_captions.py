"""Score captions against references, both in COCO's layouts."""

import argparse
import json
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('predictions', type=Path, help='a list of {"image_id", "caption"}')
    parser.add_argument('references', type=Path, help="COCO's captions file, or such a list")
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    for name in ('METEOR', 'SPICE'):
        parser.add_argument(
            f'--{name.lower()}',
            action='append_const',
            const=name,
            dest='java_scores',
            help=f'add {name}, which needs pycocoevalcap and Java',
        )


def run(args: argparse.Namespace) -> None:
    from vlc_mm.captioning.scores.coco import caption_scores
    from vlc_mm.captioning.scores.java import java_score
    from vlc_mm.captioning.scores.result_files import read_results

    captions, references, unscored = read_results(args.predictions, args.references)
    if unscored:
        print(f'note: {unscored} image(s) have no prediction, and are left out.', file=sys.stderr)
    if len(captions) == 1:
        print('note: CIDEr weighs words by their rarity, so one image scores 0.', file=sys.stderr)
    scores = caption_scores(captions, references)
    scores.update({name: java_score(name, captions, references) for name in args.java_scores or ()})
    lines = (f'{name:<8}{score:.4f}' for name, score in scores.items())
    print(json.dumps(scores, indent=2) if args.json else '\n'.join(lines))
