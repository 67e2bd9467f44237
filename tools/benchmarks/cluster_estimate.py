"""An estimate, on paper, of the GPU hours of the paper's pretraining. Nothing here is timed.

It counts one update's FLOPs and gradient bytes, and assumes the rest: see --help. A range runs
from a gradient exchange that overlaps the backward pass to one that does not.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from mmengine.registry import init_default_scope
from mmpretrain.registry import MODELS
from speed_cases.inputs import Setup
from speed_cases.pretraining import loaded_batch

from vlc_mm.engine.plan import split_batch
from vlc_mm.engine.throughput import training_flops

_GPUS_A_NODE = 8
# Fused AdamW reads a weight, its gradient and two moments and writes three; the norm reads one.
_WORDS_A_WEIGHT = 8


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument('--peak', type=float, default=989, help='TFLOP/s of a GPU: an H100 SXM')
    parser.add_argument('--mfu', type=float, default=0.4, help='the share of it that is reached')
    parser.add_argument('--memory', type=float, default=2500, help="GB/s of a GPU's memory")
    parser.add_argument('--nvlink', type=float, default=300, help='GB/s of a ring within a node')
    parser.add_argument('--network', type=float, default=100, help='GB/s of a ring across nodes')
    parser.add_argument('--latency', type=float, default=5, help='microseconds of a hop of it')
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    init_default_scope('mmpretrain')
    for arch in ('base', 'large'):
        with tempfile.TemporaryDirectory() as folder:
            setup = Setup(torch.device('cpu'), torch.float32, Path(folder), 32, arch=arch)
            config = setup.config(f'vlc_{arch}_pretrain')
            model = MODELS.build(config.model).to('meta')
            model.data_preprocessor._device = torch.device('meta')
            flops = training_flops(model, loaded_batch(setup, 0)) / setup.batch
        size = sum(4 * weight.numel() for weight in model.parameters())
        batch, updates = config.train_cfg.global_batch_size, config.train_cfg.max_iters
        print(f'{arch}: {flops / 1e9:.0f} GFLOP a pair, {size / 1e6:.0f} MB of gradients')
        print(f'{"GPUs":>6}{"pairs at once":>15}{"days":>16}{"GPU hours":>16}')
        for gpus in (8, 32, 128, 512):
            computing = flops * batch / gpus / (args.peak * 1e12 * args.mfu)
            computing += _WORDS_A_WEIGHT * size / (args.memory * 1e9)
            ring = (args.nvlink if gpus <= _GPUS_A_NODE else args.network) * 1e9
            exchange = 2 * (gpus - 1) * (size / gpus / ring + args.latency * 1e-6)
            at_once, steps = split_batch(batch, config.train_dataloader.batch_size, gpus)
            # It can overlap only the last micro-batch's backward pass, two thirds of its time.
            exposed = max(0.0, exchange - computing / steps * 2 / 3)
            least, most = ((computing + wait) * updates / 3600 for wait in (exposed, exchange))
            days = f'{least / 24:.2f} to {most / 24:.2f}'
            hours = f'{least * gpus:.0f} to {most * gpus:.0f}'
            print(f'{gpus:>6}{at_once:>15}{days:>16}{hours:>16}')


if __name__ == '__main__':
    main()
