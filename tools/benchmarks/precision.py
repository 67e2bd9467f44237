"""What each precision costs a grounding model in accuracy, and gains in time.

The input is a `tools/test.py --out` file, for its photos, phrases and true boxes. Each batch is
predicted in every precision in turn, photos' decoding included.
"""

import argparse
import time
from collections import defaultdict
from statistics import median

import mmengine
import torch
from torchvision.ops import box_iou

from vlc_mm import Predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('checkpoint')
    parser.add_argument('predictions')
    parser.add_argument('--device')
    parser.add_argument('--precisions', nargs='+', default=['bfloat16'], help='beside float32')
    args = parser.parse_args()
    rows, names = mmengine.load(args.predictions), ['float32', *args.precisions]
    models = {
        n: Predictor(args.checkpoint, args.device, precision=n, progress=False) for n in names
    }
    boxes, seconds = defaultdict[str, list](list), defaultdict[str, list](list)
    for first in range(0, len(rows), 32):
        photos, texts = (
            [row[key] for row in rows[first : first + 32]] for key in ('img_path', 'text')
        )
        for name, model in models.items():
            start = time.perf_counter()
            boxes[name] += [found.box for found in model.ground(photos, texts)]
            seconds[name].append(time.perf_counter() - start)
    truth, full = (
        torch.tensor([row['gt_bboxes'][0] for row in rows]),
        torch.tensor(boxes['float32']),
    )
    for name in names:
        own = torch.tensor(boxes[name])
        accuracy = (box_iou(own, truth).diag() >= 0.5).double().mean()
        speed = median(a / b for a, b in zip(seconds['float32'], seconds[name], strict=True))
        print(
            f"{name:<9} box accuracy {accuracy:.4f}, IoU with float32's box "
            f'{box_iou(own, full).diag().mean():.3f}, {speed:.2f} times as fast'
        )


if __name__ == '__main__':
    main()
