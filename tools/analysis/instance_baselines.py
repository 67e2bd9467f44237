"""Compare a model that finds any number of objects with always one box, and always none.

The predictions come from `tools/test.py --out`. Each split gets a table, and several also a joint
one. "One box" is the model's own `pred_bboxes`, ranked by `pred_score` for the AP and the AUC.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from vlc_mm.errors import InputError
from vlc_mm.evaluation.breakdown import group_by_split
from vlc_mm.evaluation.instances import (
    Instances,
    compute_ap,
    compute_f1,
    compute_presence_auc,
    to_array,
)
from vlc_mm.evaluation.saved_run import SavedRun, read_saved_run

_NAMES = ('f1', 'no_target_accuracy', 'target_accuracy', 'ap50', 'presence_auc')


def list_answers(run: SavedRun, rows: list[int]) -> dict[str, list[Instances]]:
    """Return the answers of the model and of each baseline to some rows of `run`."""
    answers: dict[str, list[Instances]] = {'model': [], 'one box': [], 'always empty': []}
    for row in rows:
        if (text := run.instances[row]) is not None:
            box = to_array(run.pred_boxes[row], 4)
            score = to_array((np.nan_to_num(run.confidence[row]) + 1) / 2)  # From a cosine.
            answers['model'].append(text)
            answers['one box'].append(replace(text, boxes=box, scores=score, min_score=-np.inf))
            answers['always empty'].append(replace(text, boxes=box[:0], scores=score[:0]))
    return answers


def main() -> None:
    """Print the scores of the model and of both baselines."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('predictions', type=Path)
    parser.add_argument(
        '--presence-min-area',
        type=float,
        default=0,
        help='leave out of the AUC a category that covers no more than this fraction of the photo',
    )
    args = parser.parse_args()
    try:
        run = read_saved_run(args.predictions)
    except InputError as error:
        parser.error(str(error))
    if run.is_single_box or not any(run.instances):
        parser.error(f'{args.predictions} has no text with several targets or none')
    splits = group_by_split(run)
    if len(splits) > 1:
        splits['all splits'] = list(range(len(run.texts)))
    for split, rows in splits.items():
        answers = list_answers(run, rows)
        if not (texts := answers['model']):
            continue
        absent = sum(not len(text.gt_boxes) for text in texts)
        threshold = f'min_score {texts[0].min_score:.3f}'
        print(f'\n{split}: {len(texts)} texts, {absent} with no target; {threshold}')
        print(' ' * 12, *_NAMES, sep='     ')
        for name, texts in answers.items():
            scores = compute_f1(texts) | compute_ap(texts)
            scores |= compute_presence_auc(texts, args.presence_min_area)
            cells = [(f'{scores[n]:.3f}' if n in scores else '-').rjust(len(n) + 5) for n in _NAMES]
            print(f'{name:<12}', *cells, sep='')


if __name__ == '__main__':
    main()
