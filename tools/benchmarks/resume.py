"""Check that resuming late in a run is as fast as resuming early.

It times a resumed run of one update, alternating between update 10 and update 100,000.
"""

import argparse
import contextlib
import io
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import disable_validation
from mmengine.logging import HistoryBuffer

from vlc_mm.apis import load_config, train
from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.datasets.scenes import write_scenes

_EARLY, _LATE = 10, 100_000


def train_until(root: Path, updates: int, resume: Path | None = None) -> float:
    """Pretrain the tiny model until it has made `updates` updates, and return the seconds taken."""
    options = {'data_root': str(root), 'work_dir': str(root / 'run'), 'log_level': 'ERROR'}
    config = load_config('vlc_mm::vlc/vlc_tiny_pretrain_scenes.py', options)
    disable_validation(config)
    config.train_cfg.max_iters = updates
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        train(config, str(resume) if resume else None)
    return time.perf_counter() - start


def write_later_checkpoint(early: Path, updates: int, target: Path) -> None:
    """Copy an early checkpoint, with the counters and log history it would have by `updates`."""
    checkpoint = read_checkpoint(str(early))
    checkpoint['meta']['iter'] = updates
    hub = checkpoint['message_hub']
    hub['runtime_info']['vlc_mm_loop']['position'] *= updates // _EARLY
    for name, history in hub['log_scalars'].items():
        values = np.ones(min(updates, history.max_length))
        hub['log_scalars'][name] = HistoryBuffer(values, values, history.max_length)
    torch.save(checkpoint, target)


def main() -> None:
    """Print the median time from each starting point, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--repeats', type=int, default=15)
    repeats = parser.parse_args().repeats
    with TemporaryDirectory() as folder:
        root = Path(folder)
        write_scenes(root, {'train': 2000, 'val': 1})
        train_until(root, _EARLY)
        times: dict[int, list[float]] = {_EARLY: [], _LATE: []}
        for start in times:
            write_later_checkpoint(root / f'run/iter_{_EARLY}.pth', start, root / f'{start}.pth')
        for _ in range(repeats):
            for start, seconds in times.items():
                seconds.append(train_until(root, start + 1, root / f'{start}.pth'))
    for start, seconds in times.items():
        print(f'from update {start:<7} median {statistics.median(seconds):.2f} s')
    ratios = [late / early for early, late in zip(*times.values(), strict=True)]
    low, median, high = statistics.quantiles(ratios)
    print(f'ratio: median {median:.2f}, quartiles {low:.2f} to {high:.2f}')


if __name__ == '__main__':
    main()
