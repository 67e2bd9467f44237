"""Compare the ways to decode a box from a heat map, on a trained model's saved predictions.

The predictions come from `tools/test.py --out`. Only the texts with exactly one target count.
"""

import argparse

import mmengine
import torch
from torchvision.ops import box_iou

from vlc_mm.ops.decoding import ACTIVATIONS, decode_boxes


def main() -> None:
    """Print the accuracy and mean IoU of each activation with each search method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('predictions')
    parser.add_argument('--step', type=float, default=4, help="the search's step, in input pixels")
    parser.add_argument(
        '--scale', type=float, default=2, help='the scale that the head has learned'
    )
    args = parser.parse_args()
    saved = mmengine.load(args.predictions)
    predictions = [p for p in saved if len(p.get('gt_bboxes', ())) == 1]
    if not predictions:
        parser.error(f'{args.predictions} has no text with exactly one target')
    if len(predictions) < len(saved):
        print(f'{len(predictions)} of {len(saved)} texts have exactly one target')
    height, width = predictions[0]['img_shape']
    maps = torch.tensor([p['pred_affinity'] for p in predictions]) * args.scale / 2
    sizes = torch.tensor([p['ori_shape'][::-1] * 2 for p in predictions])
    gt_boxes = torch.tensor([p['gt_bboxes'][0] for p in predictions]) / sizes
    gt_boxes *= torch.tensor([width, height] * 2)
    print('activation  method  accuracy  mean IoU')
    for activation in ACTIVATIONS:
        for method in ('push', 'exact'):
            boxes = decode_boxes(
                maps, (height, width), method, step=args.step, activation=activation
            )
            ious = torch.cat(
                [box_iou(a[None], b[None])[0] for a, b in zip(boxes, gt_boxes, strict=True)]
            )
            accuracy = (ious >= 0.5).float().mean()
            print(f'{activation:<11} {method:<7} {accuracy:8.3f} {ious.mean():9.3f}')


if __name__ == '__main__':
    main()
