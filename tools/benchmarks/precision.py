"""Measure what each precision costs a grounding model in accuracy, and gains in speed.

The photos, phrases and true boxes come from a `tools/test.py --out` file. Each batch is predicted
in every precision in turn, and the times include decoding the photos.
"""

import argparse
import time
from collections import defaultdict
from statistics import median
from typing import Any

import mmengine
import torch
from torchvision.ops import box_iou

from vlc_mm import Predictor


def main() -> None:
    """Print the accuracy and the speed of each precision, compared with float32."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('checkpoint')
    parser.add_argument('predictions')
    parser.add_argument('--device')
    parser.add_argument('--precisions', nargs='+', default=['bfloat16'], help='beside float32')
    args = parser.parse_args()
    rows = mmengine.load(args.predictions)
    names = ['float32', *args.precisions]
    models: dict[str, Any] = {
        name: Predictor(args.checkpoint, args.device, precision=name, progress=False)
        for name in names
    }
    boxes, seconds = defaultdict[str, list](list), defaultdict[str, list](list)
    for offset in range(0, len(rows), 32):
        photos = [row['img_path'] for row in rows[offset : offset + 32]]
        texts = [row['text'] for row in rows[offset : offset + 32]]
        for name, model in models.items():
            start = time.perf_counter()
            boxes[name] += [result.box for result in model.ground(photos, texts)]
            seconds[name].append(time.perf_counter() - start)
    gt_boxes = torch.tensor([row['gt_bboxes'][0] for row in rows])
    float32_boxes = torch.tensor(boxes['float32'])
    for name in names:
        pred_boxes = torch.tensor(boxes[name])
        accuracy = (box_iou(pred_boxes, gt_boxes).diag() >= 0.5).double().mean()
        speed = median(a / b for a, b in zip(seconds['float32'], seconds[name], strict=True))
        print(
            f"{name:<9} box accuracy {accuracy:.4f}, IoU with float32's box "
            f'{box_iou(pred_boxes, float32_boxes).diag().mean():.3f}, {speed:.2f} times as fast'
        )


if __name__ == '__main__':
    main()
