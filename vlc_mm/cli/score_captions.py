"""Score captions against references, both in COCO's formats."""

import argparse
import json
import sys
from pathlib import Path

_JAVA_SCORES = ('METEOR', 'SPICE')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm score-captions`."""
    parser.add_argument('predictions', type=Path, help='a list of {"image_id", "caption"}')
    parser.add_argument('references', type=Path, help="COCO's captions file, or such a list")
    parser.add_argument('--json', action='store_true', help='print one JSON object')
    for name in _JAVA_SCORES:
        purpose = f'add {name}, which needs pycocoevalcap and Java'
        parser.add_argument(f'--{name.lower()}', action='store_true', help=purpose)


def run(args: argparse.Namespace) -> None:
    """Print the scores, as a table or as JSON."""
    from vlc_mm.captioning.scores.coco import compute_caption_scores
    from vlc_mm.captioning.scores.java import compute_java_score
    from vlc_mm.captioning.scores.result_files import read_results

    captions, references, unscored = read_results(args.predictions, args.references)
    if unscored:
        print(f'note: {unscored} image(s) have no prediction, and are left out.', file=sys.stderr)
    if len(captions) == 1:
        print('note: CIDEr weighs words by their rarity, so one image scores 0.', file=sys.stderr)
    scores = compute_caption_scores(captions, references)
    for name in _JAVA_SCORES:
        if getattr(args, name.lower()):
            scores[name] = compute_java_score(name, captions, references)
    lines = (f'{name:<8}{score:.4f}' for name, score in scores.items())
    print(json.dumps(scores, indent=2) if args.json else '\n'.join(lines))
