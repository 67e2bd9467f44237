"""Compare a grounding run with its controls: the best constant box, and shuffled expressions.

Both files come from `tools/test.py --out`, the second with
`--cfg-options test_dataloader.dataset.shuffle_text=True`. Only the texts with exactly one target
count; `instance_baselines.py` has the baselines for the others.
"""

import argparse
import itertools

import mmengine
import numpy as np
import torch
from torchvision.ops import box_iou

_RESAMPLES = 10_000


def compute_hits(predictions: list[dict]) -> np.ndarray:
    """Return 1 for each predicted box with an IoU of at least 0.5, and 0 for the others."""
    pairs = ((torch.tensor(p['pred_bboxes']), torch.tensor(p['gt_bboxes'])) for p in predictions)
    return np.array([float(box_iou(*pair)) >= 0.5 for pair in pairs], dtype=float)


def bootstrap_interval(values: np.ndarray, photos: list[str]) -> tuple[float, float]:
    """Return a 95% bootstrap interval of the mean of `values`.

    It resamples photos rather than expressions, since errors on one photo are correlated.
    """
    _, groups = np.unique(photos, return_inverse=True)
    sums, counts = np.bincount(groups, values), np.bincount(groups)
    draws = np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)))
    low, high = np.percentile(sums[draws].sum(axis=1) / counts[draws].sum(axis=1), [2.5, 97.5])
    return float(low), float(high)


def score_best_constant_box(predictions: list[dict], steps: int = 20) -> float:
    """Return the accuracy of the best single box on a grid, chosen on these same expressions."""
    sizes = torch.tensor([p['ori_shape'][::-1] * 2 for p in predictions])
    gt_boxes = torch.tensor([p['gt_bboxes'][0] for p in predictions]) / sizes
    spans = list(itertools.combinations(range(steps + 1), 2))
    boxes = torch.tensor([(x[0], y[0], x[1], y[1]) for x in spans for y in spans]) / steps
    return max(float((box_iou(b, gt_boxes) >= 0.5).float().mean(1).max()) for b in boxes.split(256))


def main() -> None:
    """Print the accuracy of the model and of both controls."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('predictions')
    parser.add_argument('shuffled')
    args = parser.parse_args()
    real, shuffled = mmengine.load(args.predictions), mmengine.load(args.shuffled)
    if [p.get('gt_bboxes') for p in real] != [p.get('gt_bboxes') for p in shuffled]:
        parser.error('the two files cover different samples; test both on the same set')
    total = len(real)
    real, shuffled = (
        [p for p in run if len(p.get('gt_bboxes', ())) == 1] for run in (real, shuffled)
    )
    if not real:
        parser.error(f'{args.predictions} has no text with exactly one target')
    if len(real) < total:
        print(f'{len(real)} of {total} texts have exactly one target')
    photos = [p['img_path'] for p in real]
    print(f'{len(real)} expressions on {len(set(photos))} photos; 95% intervals over photos')
    rows = {'model': compute_hits(real), 'shuffled': compute_hits(shuffled)}
    rows['difference'] = rows['model'] - rows['shuffled']
    for name, values in rows.items():
        low, high = bootstrap_interval(values, photos)
        print(f'{name:<13} {values.mean():.3f}  [{low:.3f}, {high:.3f}]')
    print(f'{"constant box":<13} {score_best_constant_box(real):.3f}')


if __name__ == '__main__':
    main()
