"""Do time and memory grow faster than the job, at ten times its size?

The models are tiny, so that the code around them shows. Each run is a process of its own, and its
memory is the peak above what it had at the start. Linux only.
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

from vlc_mm import Predictor
from vlc_mm.apis import evaluate, load_config, train
from vlc_mm.datasets.scenes import write_scenes
from vlc_mm.ops import decode_boxes

Job = Callable[[], object]


def _train(root: Path, task: str, folder: str, **settings: object) -> None:
    options = {key.replace('__', '.'): value for key, value in settings.items()}
    options.update(data_root=str(root), load_from=None, work_dir=str(root / folder))
    config = load_config(
        f'vlc_mm::vlc/vlc_tiny_{task}_scenes.py', {'log_level': 'ERROR', **options}
    )
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    train(config)


def _photos(root: Path, count: int) -> Path:
    folder = Path(tempfile.mkdtemp(dir=root))
    for number, photo in zip(range(count), sorted(root.glob('train2014/*')) * count, strict=False):
        os.link(photo, folder / f'{number}.jpg')
    return folder


def batch(root: Path, size: int, at_once: int | None = None) -> Job:
    sizes = dict(train_cfg__global_batch_size=size, train_dataloader__batch_size=at_once or size)
    return lambda: _train(root, 'pretrain', 'batch', train_cfg__max_iters=20, **sizes)


def accumulated(root: Path, size: int) -> Job:
    return batch(root, size, 32)


def gallery(root: Path, size: int) -> Job:
    options = {
        'data_root': str(root),
        'test_dataloader.dataset.indices': size,
        'log_level': 'ERROR',
    }
    options.update({'work_dir': str(root / 'test'), 'test_dataloader.dataset.texts_per_image': 1})
    config = load_config('vlc_mm::vlc/vlc_tiny_retrieval_scenes.py', options)
    return lambda: evaluate(config, str(root / 'retrieval'))


def search(root: Path, size: int) -> Job:
    model, folder = Predictor(root / 'pretrain', progress=False), _photos(root, size)
    return lambda: model.search(folder, 'a red circle', index=folder / '.index')


def ground(root: Path, size: int) -> Job:
    model, folder = Predictor(root / 'grounding', progress=False), _photos(root, size)
    return lambda: model.ground(folder, 'the red circle')


def decode(root: Path, size: int) -> Job:
    maps = torch.randn(size, 24, 24).clamp(-1, 1)
    return lambda: decode_boxes(maps, (384, 384))


# The usual size, and the power of it by which the job itself grows.
CASES = {
    batch: (32, 1),
    accumulated: (32, 1),
    gallery: (40, 2),
    search: (500, 1),
    ground: (500, 1),
    decode: (64, 1),
}


def _megabytes(field: str) -> float:
    return int(re.findall(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[0]) / 1e3


def _measure(case: Callable[[Path, int], Job], root: Path, size: int) -> tuple[float, float]:
    case(root, 2)()  # The first call loads code.
    job = case(root, size)
    Path('/proc/self/clear_refs').write_text('5')  # Resets the peak.
    before, start = _megabytes('VmRSS'), time.perf_counter()
    job()
    return time.perf_counter() - start, _megabytes('VmHWM') - before


def _prepare(root: Path) -> None:
    write_scenes(root, {'train': 400, 'val': 4, 'testA': 400})
    for task in ('pretrain', 'grounding', 'retrieval'):
        _train(root, task, task, train_cfg__max_iters=20)


def _apart(function: Callable, *arguments: object) -> tuple:
    with ProcessPoolExecutor(1, multiprocessing.get_context('fork')) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--rounds', type=int, default=3)
    rounds, root = parser.parse_args().rounds, Path(tempfile.mkdtemp())
    os.environ['VLC_MM_CACHE'] = str(root / 'cache')
    try:
        _apart(_prepare, root)
        for case, (size, power) in CASES.items():
            runs = [
                [_apart(_measure, case, root, n) for n in (size, 10 * size)] for _ in range(rounds)
            ]
            ratio = median(large[0] / small[0] for small, large in runs)
            small, large = (median(run[which][1] for run in runs) for which in (0, 1))
            print(
                f'{case.__name__}, {size} to {10 * size}: work x {10**power}, time x {ratio:.1f}, '
                f'memory {small:.0f} to {large:.0f} MB',
                flush=True,
            )
    finally:
        shutil.rmtree(root)


if __name__ == '__main__':
    main()
