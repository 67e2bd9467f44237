"""Compare the ways to divide a heat map into objects, on a trained model's saved predictions.

The predictions come from `tools/test.py --out`. Only the texts that have a target count, at the
model's own threshold: on the others, all these decoders agree.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import mmengine
import numpy as np
import torch

from vlc_mm.evaluation.instances import Instances, compute_ap, compute_f1
from vlc_mm.ops.decoding import compute_search_grid
from vlc_mm.ops.exact_search import search_exact
from vlc_mm.ops.instances import Detections, decode_instances

_MAX_SEARCHES = 8


def search_repeatedly(
    maps: torch.Tensor, size: tuple[int, int], step: float, tightness: float
) -> list[Detections]:
    """Find the best box, erase it with a margin of one cell, and search the rest of the map."""
    values = compute_search_grid(maps, size, step, 'sigmoid')
    to_pixels = torch.tensor([size[1] / values.shape[2], size[0] / values.shape[1]] * 2)
    boxes, scores = torch.zeros(len(maps), _MAX_SEARCHES, 4), torch.zeros(len(maps), _MAX_SEARCHES)
    for turn in range(_MAX_SEARCHES):
        peaks = values.amax(dim=(1, 2), keepdim=True).clamp(min=1e-9)
        cells = search_exact((values >= peaks / 2) * values / peaks, tightness)
        boxes[:, turn] = cells * to_pixels
        for index, (left, top, right, bottom) in enumerate(cells.tolist()):
            scores[index, turn] = values[index, top:bottom, left:right].max()
            values[index, max(0, top - 1) : bottom + 1, max(0, left - 1) : right + 1] = 0
    return [Detections(*pair) for pair in zip(boxes, scores, strict=True)]


def main() -> None:
    """Print each decoder's F1 on texts with one target and with several, and its AP50."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('predictions')
    parser.add_argument('--step', type=float, default=4, help="the search's step, in input pixels")
    parser.add_argument('--scale', type=float, default=2, help='the scale that the head learned')
    args = parser.parse_args()
    saved = mmengine.load(args.predictions)
    saved = [row for row in saved if row.get('gt_bboxes') and 'pred_instance_scores' in row]
    if not saved:
        parser.error(f'{args.predictions} is not from a model that finds several objects')
    size = tuple(saved[0]['img_shape'])
    maps = torch.tensor([row['pred_affinity'] for row in saved]) * args.scale / 2
    decoders: dict[str, Callable] = {}
    for valley in (0.5, 0.7, 0.8, 0.9, 0.97):
        decoders[f'valley {valley}'] = partial(decode_instances, min_score=0, valley=valley)
    for tightness in (1, 2):
        name = f'repeated search, tightness {tightness}'
        decoders[name] = partial(search_repeatedly, tightness=tightness)
    print(f'{"decoder":<30}  F1, one target  F1, several  AP50')
    for name, decode in decoders.items():
        texts = []
        for row, (boxes, scores) in zip(saved, decode(maps, size, step=args.step), strict=True):
            boxes = boxes.numpy() * np.tile(np.divide(row['ori_shape'], size)[::-1], 2)
            texts.append(replace(Instances.from_sample(row), boxes=boxes, scores=scores.numpy()))
        one = compute_f1([text for text in texts if len(text.gt_boxes) == 1]).get('f1', np.nan)
        several = compute_f1([text for text in texts if len(text.gt_boxes) > 1]).get('f1', np.nan)
        print(f'{name:<30}{one:16.3f}{several:13.3f}{compute_ap(texts).get("ap50", np.nan):6.3f}')


if __name__ == '__main__':
    main()
