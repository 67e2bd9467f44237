"""Score predicted captions against reference captions.

The command prints CIDEr, BLEU-1 to BLEU-4 and ROUGE-L. Images with no prediction are left out.
"""

import argparse
import json
import sys
from pathlib import Path

_JAVA_SCORES = ('METEOR', 'SPICE')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm score-captions`."""
    parser.add_argument(
        'predictions', type=Path, help='a JSON list of objects with an `image_id` and a `caption`'
    )
    parser.add_argument(
        'references',
        type=Path,
        help='a COCO captions file, or a JSON list in the same form as the predictions',
    )
    parser.add_argument('--json', action='store_true', help='print the scores as one JSON object')
    for name in _JAVA_SCORES:
        purpose = f'also compute {name}, which needs pycocoevalcap and Java'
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
