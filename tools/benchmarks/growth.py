"""Check that time and memory grow no faster than the work, by running each job at 1x and 10x.

The models are tiny, so that the cost of the code around them shows. Each run is a process of its
own, and its memory is the peak above what it had at the start. Linux only.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
from common import disable_validation

from vlc_mm import Predictor
from vlc_mm.apis import evaluate, load_config, train
from vlc_mm.datasets.scenes import write_scenes
from vlc_mm.ops import decode_boxes

Job = Callable[[], object]


def _train(root: Path, task: str, folder: str, **settings: object) -> None:
    """Train a tiny config. In the names of `settings`, `__` stands for a dot."""
    options = {key.replace('__', '.'): value for key, value in settings.items()}
    options.update(data_root=str(root), load_from=None, work_dir=str(root / folder))
    config = load_config(
        f'vlc_mm::vlc/vlc_tiny_{task}_scenes.py', {'log_level': 'ERROR', **options}
    )
    disable_validation(config)
    train(config)


def _link_photos(root: Path, count: int) -> Path:
    """Return a new folder of `count` hard links to the scenes, repeating them if need be."""
    folder = Path(tempfile.mkdtemp(dir=root))
    for number, photo in zip(range(count), sorted(root.glob('train2014/*')) * count, strict=False):
        os.link(photo, folder / f'{number}.jpg')
    return folder


def make_batch_job(root: Path, size: int, micro_batch: int | None = None) -> Job:
    """Make a job of 20 pretraining updates with a global batch of `size`."""
    sizes = dict(
        train_cfg__global_batch_size=size, train_dataloader__batch_size=micro_batch or size
    )
    return lambda: _train(root, 'pretrain', 'batch', train_cfg__max_iters=20, **sizes)


def make_accumulated_job(root: Path, size: int) -> Job:
    """Make the same job, with the batch accumulated from micro-batches of 32."""
    return make_batch_job(root, size, 32)


def make_gallery_job(root: Path, size: int) -> Job:
    """Make a job that tests retrieval on `size` images and as many captions."""
    options = {
        'data_root': str(root),
        'test_dataloader.dataset.indices': size,
        'test_dataloader.dataset.texts_per_image': 1,
        'log_level': 'ERROR',
        'work_dir': str(root / 'test'),
    }
    config = load_config('vlc_mm::vlc/vlc_tiny_retrieval_scenes.py', options)
    return lambda: evaluate(config, str(root / 'retrieval'))


def make_search_job(root: Path, size: int) -> Job:
    """Make a job that indexes and searches a folder of `size` images."""
    model, folder = Predictor(root / 'pretrain', progress=False), _link_photos(root, size)
    return lambda: model.search(folder, 'a red circle', index=folder / '.index')


def make_ground_job(root: Path, size: int) -> Job:
    """Make a job that grounds one phrase in `size` images."""
    model, folder = Predictor(root / 'grounding', progress=False), _link_photos(root, size)
    return lambda: model.ground(folder, 'the red circle')


def make_decode_job(root: Path, size: int) -> Job:
    """Make a job that decodes boxes from `size` heat maps."""
    maps = torch.randn(size, 24, 24).clamp(-1, 1)
    return lambda: decode_boxes(maps, (384, 384))


# What makes each job, its default size, and the power of the size by which its work grows.
CASES: dict[str, tuple[Callable[[Path, int], Job], int, int]] = {
    'batch': (make_batch_job, 32, 1),
    'accumulated': (make_accumulated_job, 32, 1),
    'gallery': (make_gallery_job, 40, 2),
    'search': (make_search_job, 500, 1),
    'ground': (make_ground_job, 500, 1),
    'decode': (make_decode_job, 64, 1),
}


def _read_megabytes(field: str) -> float:
    return int(re.findall(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[0]) / 1e3


def _measure(make_job: Callable[[Path, int], Job], root: Path, size: int) -> tuple[float, float]:
    """Return the seconds and the extra megabytes that a job takes."""
    make_job(root, 2)()  # The first call loads code.
    job = make_job(root, size)
    Path('/proc/self/clear_refs').write_text('5')  # Resets the peak.
    before, start = _read_megabytes('VmRSS'), time.perf_counter()
    job()
    return time.perf_counter() - start, _read_megabytes('VmHWM') - before


def _prepare(root: Path) -> None:
    """Write the scenes and train the checkpoints that the jobs use."""
    write_scenes(root, {'train': 400, 'val': 4, 'testA': 400})
    for task in ('pretrain', 'grounding', 'retrieval'):
        _train(root, task, task, train_cfg__max_iters=20)


def _run_in_new_process(function: Callable, *arguments: object) -> tuple:
    with ProcessPoolExecutor(1, multiprocessing.get_context('fork')) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    """Print how each job's time and memory grow."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rounds', type=int, default=3)
    rounds = parser.parse_args().rounds
    root = Path(tempfile.mkdtemp())
    os.environ['VLC_MM_CACHE'] = str(root / 'cache')
    try:
        _run_in_new_process(_prepare, root)
        for name, (make_job, size, power) in CASES.items():
            runs = [
                [_run_in_new_process(_measure, make_job, root, n) for n in (size, 10 * size)]
                for _ in range(rounds)
            ]
            ratio = median(large[0] / small[0] for small, large in runs)
            small, large = (median(run[which][1] for run in runs) for which in (0, 1))
            print(
                f'{name}, {size} to {10 * size}: work x {10**power}, time x {ratio:.1f}, '
                f'memory {small:.0f} to {large:.0f} MB',
                flush=True,
            )
    finally:
        shutil.rmtree(root)


if __name__ == '__main__':
    main()
