"""Estimate the GPU memory and hours of the paper's configs by arithmetic. Nothing here is timed.

It counts a training step's FLOPs and live tensors, and assumes the rest: see --help. docs/gpus.md
summarizes its two tables. It needs no GPU, data or download.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from speed_cases.counting import StepCounter
from speed_cases.inputs import Setup

from vlc_mm.apis import load_config
from vlc_mm.engine.batch_plan import split_batch

# The training samples of each task, rounded. Pretraining's are those of the 4M set.
_SAMPLES = {
    'pretrain': 5_150_000,
    'grounding_refcoco': 321_000,
    'retrieval_coco': 567_000,
    'retrieval_flickr30k': 145_000,
    'vqa': 1_100_000,
    'nlvr2': 86_000,
    'aokvqa': 17_000,
    'imagenet': 1_281_000,
}
# Without MIM no patch is hidden, so the second of these is the costliest ablation.
_VARIANTS = ('pretrain_release', 'pretrain_4m_mlm_itm')
CONFIGS = [
    *(f'vlc_base_{task}' for task in ('pretrain_one_node', *_VARIANTS, *_SAMPLES)),
    *(f'vlc_large_{task}' for task in ('pretrain_sharded', *_VARIANTS, *_SAMPLES)),
]
_SCALED_CONFIGS = ('vlc_base_pretrain', 'vlc_large_pretrain')
_CARD_GB = (80, 40, 24, 16)
# The rest is left for the allocator's slack, the CUDA context and the kernels' workspaces.
_USABLE_MEMORY = 0.8
_GPUS_PER_NODE = 8
# Fused AdamW reads a weight, its gradient and two moments and writes three; the norm reads one.
_ACCESSES_PER_WEIGHT = 8


@dataclass(frozen=True)
class Costs:
    """What training with a config takes.

    Attributes:
        config: The config.
        samples: The number of samples that the whole run trains on.
        flops: The FLOPs of a sample.
        weight_bytes: The size of the weights, and so of the gradients.
        fixed_bytes: A GPU's memory that does not grow with the micro-batch.
        sample_bytes: Its memory for each sample of the micro-batch.
    """

    config: Config
    samples: float
    flops: float
    weight_bytes: int
    fixed_bytes: float
    sample_bytes: float

    def estimate_gb(self, batch_size: int) -> float:
        """Return the peak of a GPU's live tensors at a micro-batch of this size."""
        return (self.fixed_bytes + batch_size * self.sample_bytes) / 1e9

    def choose_batch_size(self, card_gb: float) -> int | None:
        """Return the largest power of two, up to the global batch, that fits a card, if any."""
        sizes = (2**n for n in range(self.config.train_cfg.global_batch_size.bit_length()))
        fitting = (size for size in sizes if self.estimate_gb(size) <= _USABLE_MEMORY * card_gb)
        return max(fitting, default=None)


def _load_config(name: str, folder: Path) -> Config:
    """Load a shipped config at its own size, with nothing to download."""
    setup = Setup(torch.device('cpu'), torch.float32, folder, 1)
    config = load_config(f'vlc_mm::vlc/{name}.py')
    if 'tokenizer' in config.model:
        config.model.tokenizer = setup.load_config('vlc_base_pretrain').model.tokenizer
    if config.model.type == 'VLCVQA':
        config.model.answers = [f'w{n}' for n in range(3129)]
    return config


def count_costs(name: str) -> Costs:
    """Count the costs of a config in `configs/vlc/`, on one GPU of a node."""
    with tempfile.TemporaryDirectory() as folder:
        return _count_costs(name, _load_config(name, Path(folder)))


def _count_costs(name: str, config: Config) -> Costs:
    counter = StepCounter(config)
    size, schedule = config.train_dataloader.batch_size, config.train_cfg
    whole, half = (counter.count_peak_bytes(n) for n in (size, size // 2))
    sample_bytes = (whole - half) / (size - size // 2)
    # Beside the weights and the gradients, a GPU holds AdamW's two moments and DDP's buckets.
    moments = 2 / _GPUS_PER_NODE if config.optim_wrapper.optimizer.type == 'ShardedAdamW' else 2
    buckets = not config.get('model_wrapper_cfg', {}).get('gradient_as_bucket_view')
    fixed_bytes = (2 + moments + buckets) * counter.weight_bytes + whole - size * sample_bytes
    if schedule.get('max_iters'):
        samples = schedule.max_iters * schedule.global_batch_size
    else:
        samples = schedule.max_epochs * next(n for task, n in _SAMPLES.items() if task in name)
    flops = counter.count_flops(size)
    return Costs(config, samples, flops, counter.weight_bytes, fixed_bytes, sample_bytes)


def estimate_hours(costs: Costs, gpus: int, args: argparse.Namespace) -> tuple[float, float]:
    """Return the run's hours if the gradient exchange overlaps the backward pass, and if not."""
    batch = costs.config.train_cfg.global_batch_size
    compute_seconds = costs.flops * batch / gpus / (args.peak * 1e12 * args.mfu)
    compute_seconds += _ACCESSES_PER_WEIGHT * costs.weight_bytes / (args.memory * 1e9)
    bandwidth = (args.nvlink if gpus <= _GPUS_PER_NODE else args.network) * 1e9
    hop_seconds = costs.weight_bytes / gpus / bandwidth + args.latency * 1e-6
    exchange_seconds = 2 * (gpus - 1) * hop_seconds
    _, steps = split_batch(batch, costs.config.train_dataloader.batch_size, gpus)
    # The exchange overlaps only the last micro-batch's backward pass, 2/3 of its time.
    exposed = max(0.0, exchange_seconds - compute_seconds / steps * 2 / 3)
    hours_per_second = costs.samples / batch / 3600
    return (
        (compute_seconds + exposed) * hours_per_second,
        (compute_seconds + exchange_seconds) * hours_per_second,
    )


def _round(value: float) -> str:
    """Format an estimate with two significant digits."""
    return f'{float(f"{value:.2g}"):,g}'


def _print_row(*cells: object, header: bool = False) -> None:
    print(f'| {" | ".join(map(str, cells))} |', flush=True)
    if header:
        print('|---' * len(cells) + '|')


def _print_config(name: str, costs: Costs, args: argparse.Namespace) -> None:
    size = costs.config.train_dataloader.batch_size
    hours, _ = estimate_hours(costs, 1, args)
    fitting = ', '.join(str(costs.choose_batch_size(card) or '-') for card in _CARD_GB)
    figures = costs.estimate_gb(size), costs.flops / 1e9, costs.samples / hours / 3600, hours
    _print_row(f'`{name}.py`', size, *map(_round, figures), fitting)


def _print_scaling(name: str, costs: Costs, args: argparse.Namespace) -> None:
    for gpus in (8, 32, 128, 512):
        hours = estimate_hours(costs, gpus, args)
        ranges = (dict.fromkeys(_round(h * factor) for h in hours) for factor in (1, gpus))
        _print_row(f'`{name}.py`', gpus, *map(' to '.join, ranges))


def _parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument('configs', nargs='*', default=CONFIGS, help='names in configs/vlc/')
    parser.add_argument('--peak', type=float, default=989, help='TFLOP/s of a GPU: an H100 SXM')
    parser.add_argument('--mfu', type=float, default=0.3, help='the fraction of --peak reached')
    parser.add_argument('--memory', type=float, default=2500, help="GB/s of a GPU's memory")
    parser.add_argument('--nvlink', type=float, default=300, help='GB/s of a ring within a node')
    parser.add_argument('--network', type=float, default=100, help='GB/s of a ring across nodes')
    parser.add_argument('--latency', type=float, default=5, help='microseconds for a hop of a ring')
    args = parser.parse_args()
    args.configs = [Path(name).stem for name in args.configs]
    for name in args.configs:
        if name not in CONFIGS and not name.startswith(_SCALED_CONFIGS):
            parser.error(f'{name} is not known. Give a pretraining config, or one of {CONFIGS}.')
    return args


def main() -> None:
    """Print each config's memory and hours, and then how pretraining scales with the GPUs."""
    args = _parse_args()
    init_default_scope('mmpretrain')
    MMLogger.get_current_instance().setLevel('ERROR')
    fitting = f'`batch_size` for {", ".join(map(str, _CARD_GB))} GB'
    titles = 'Memory, GB', 'GFLOP a sample', 'Samples a second', 'GPU hours', fitting
    _print_row('Config', '`batch_size`', *titles, header=True)
    scaled = {}
    for name in args.configs:
        _print_config(name, costs := count_costs(name), args)
        if name in _SCALED_CONFIGS:
            scaled[name] = costs
    if scaled:
        print()
        _print_row('Config', 'GPUs', 'Hours', 'GPU hours', header=True)
    for name, costs in scaled.items():
        _print_scaling(name, costs, args)


if __name__ == '__main__':
    main()
