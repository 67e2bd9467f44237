"""Estimate the GPU hours of the paper's pretraining by arithmetic. Nothing here is timed.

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
from speed_cases.pretraining import make_batch

from vlc_mm.engine.batch_plan import split_batch
from vlc_mm.engine.throughput import count_training_flops

_GPUS_PER_NODE = 8
# Fused AdamW reads a weight, its gradient and two moments and writes three; the norm reads one.
_ACCESSES_PER_WEIGHT = 8


def _parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument('--peak', type=float, default=989, help='TFLOP/s of a GPU: an H100 SXM')
    parser.add_argument('--mfu', type=float, default=0.4, help='the fraction of --peak reached')
    parser.add_argument('--memory', type=float, default=2500, help="GB/s of a GPU's memory")
    parser.add_argument('--nvlink', type=float, default=300, help='GB/s of a ring within a node')
    parser.add_argument('--network', type=float, default=100, help='GB/s of a ring across nodes')
    parser.add_argument('--latency', type=float, default=5, help='microseconds for a hop of a ring')
    return parser.parse_args()


def main() -> None:
    """Print the estimated days and GPU hours of VLC-Base and VLC-Large at four cluster sizes."""
    args = _parse_args()
    init_default_scope('mmpretrain')
    for arch in ('base', 'large'):
        with tempfile.TemporaryDirectory() as folder:
            setup = Setup(torch.device('cpu'), torch.float32, Path(folder), 32, arch=arch)
            config = setup.load_config(f'vlc_{arch}_pretrain')
            model = MODELS.build(config.model).to('meta')
            model.data_preprocessor._device = torch.device('meta')
            flops = count_training_flops(model, make_batch(setup, 0)) / setup.batch
        gradient_bytes = sum(4 * weight.numel() for weight in model.parameters())
        batch, updates = config.train_cfg.global_batch_size, config.train_cfg.max_iters
        print(f'{arch}: {flops / 1e9:.0f} GFLOP a pair, {gradient_bytes / 1e6:.0f} MB of gradients')
        print(f'{"GPUs":>6}{"pairs at once":>15}{"days":>16}{"GPU hours":>16}')
        for gpus in (8, 32, 128, 512):
            compute_seconds = flops * batch / gpus / (args.peak * 1e12 * args.mfu)
            compute_seconds += _ACCESSES_PER_WEIGHT * gradient_bytes / (args.memory * 1e9)
            bandwidth = (args.nvlink if gpus <= _GPUS_PER_NODE else args.network) * 1e9
            exchange_seconds = (
                2 * (gpus - 1) * (gradient_bytes / gpus / bandwidth + args.latency * 1e-6)
            )
            micro_batch, num_micro_batches = split_batch(
                batch, config.train_dataloader.batch_size, gpus
            )
            # The exchange overlaps only the last micro-batch's backward pass, 2/3 of its time.
            exposed = max(0.0, exchange_seconds - compute_seconds / num_micro_batches * 2 / 3)
            low, high = (
                (compute_seconds + wait) * updates / 3600 for wait in (exposed, exchange_seconds)
            )
            days = f'{low / 24:.2f} to {high / 24:.2f}'
            hours = f'{low * gpus:.0f} to {high * gpus:.0f}'
            print(f'{gpus:>6}{micro_batch:>15}{days:>16}{hours:>16}')


if __name__ == '__main__':
    main()
