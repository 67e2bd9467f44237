"""Measure how a caption data set scales: indexing time, reopening time and a worker's memory.

The image-text pairs are generated. Linux only.
"""

import argparse
import multiprocessing
import os
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from mmengine.dataset import DefaultSampler
from PIL import Image

import vlc_mm.registry  # noqa: F401
from vlc_mm.datasets import ImageCaptionDataset, LoadPhoto
from vlc_mm.engine.micro_batches import MicroBatchLoader
from vlc_mm.engine.sampler import EndlessBatchSampler

_BATCH = 100
_PHOTO = 'COCO_train2014_{:012d}.jpg'


def write_pairs(root: Path, pairs: int) -> None:
    """Write a CSV of pairs with distinct image names, and one that holds out 0.1% of them."""
    rng = random.Random(0)
    words = [f'word{number}' for number in range(1000)]
    Image.effect_noise((32, 32), 50).save(root / _PHOTO.format(0))
    for name, numbers in (('pairs.csv', range(pairs)), ('held_out.csv', range(1, pairs, 1000))):
        with (root / name).open('w') as file:
            file.write('image,caption,url\n')
            for n in numbers:
                text = ' '.join(rng.choices(words, k=8))
                file.write(f'{_PHOTO.format(n)},{text},http://example.com/{n}.jpg\n')


def open_pairs(root: Path) -> ImageCaptionDataset:
    """Open the generated pairs as a data set in which every sample loads the same small image."""

    def load_image(record: dict) -> dict:
        return LoadPhoto()({**record, 'img_path': str(root / _PHOTO.format(0))})

    return ImageCaptionDataset(
        'pairs.csv', str(root), held_out_files='held_out.csv', pipeline=[load_image]
    )


def measure_private_megabytes(_: Any = None) -> float:
    """Return the memory that this process shares with no other.

    It ignores an argument so that it can be a `collate_fn`, and so run in the worker.
    """
    lines = Path('/proc/self/smaps_rollup').read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith('Private_')) / 1024


def time_opening(root: Path) -> tuple[float, float, float]:
    """Open the data set, and return the wall seconds, CPU seconds and peak megabytes."""
    start, cpu = time.perf_counter(), time.process_time()
    open_pairs(root)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - start, time.process_time() - cpu, peak


def measure_worker_memory(root: Path, reads: int) -> list[float]:
    """Return a worker's private megabytes after each quarter of `reads` shuffled samples."""
    data, batches = open_pairs(root), reads // _BATCH
    loader = SimpleNamespace(
        dataset=data,
        batch_sampler=EndlessBatchSampler(DefaultSampler(data, seed=0), _BATCH),
        collate_fn=measure_private_megabytes,
        num_workers=1,
        pin_memory=False,
        timeout=0,
        **dict.fromkeys(('worker_init_fn', 'prefetch_factor', 'multiprocessing_context')),
    )
    micro_batches = MicroBatchLoader(loader, seed=0, steps=1, updates=batches)
    sizes = [batch.data for _ in range(batches) for batch in micro_batches.take_update()]
    return [sizes[batches * quarter // 4 - 1] for quarter in (1, 2, 3, 4)]


def run_in_new_process(function: Any, *arguments: Any) -> Any:
    """Call `function` in a forked process, so that its memory is measured separately."""
    with ProcessPoolExecutor(1, multiprocessing.get_context('fork')) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    """Print the measurements for each size of data set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--pairs', type=int, nargs='+', default=[1_000_000, 10_000_000])
    parser.add_argument('--reads', type=int, default=400_000, help='samples that a worker reads')
    args = parser.parse_args()
    for pairs in args.pairs:
        with TemporaryDirectory() as folder:
            root = Path(folder)
            os.environ['VLC_MM_CACHE'] = str(root / 'cache')
            write_pairs(root, pairs)
            seconds, cpu, peak = run_in_new_process(time_opening, root)
            reopening = run_in_new_process(time_opening, root)[0]
            size = sum(file.stat().st_size for file in (root / 'cache').iterdir()) >> 20
            memory = ', '.join(f'{mb:.1f}' for mb in measure_worker_memory(root, args.reads))
        print(
            f'{pairs:,} pairs\n'
            f'  indexing   {seconds:.0f} s; {cpu / pairs * 1e6:.1f} CPU microseconds a pair; '
            f'peak {peak:.0f} MB of memory; {size} MB on disk\n'
            f'  reopening  {reopening:.2f} s\n'
            f'  worker     {memory} MB private, after each quarter of {args.reads:,} reads',
            flush=True,
        )


if __name__ == '__main__':
    main()
