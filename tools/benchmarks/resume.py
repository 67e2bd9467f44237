"""Times a resumed run of one update, from update 10 and from update 100,000, interleaved."""

import argparse
import contextlib
import io
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

from vlc_mm.apis import load_config, train
from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.datasets.scenes import write_scenes

_EARLY, _LATE = 10, 100_000


def train_until(root: Path, updates: int, resume: Path | None = None) -> float:
    options = {'data_root': str(root), 'work_dir': str(root / 'run'), 'log_level': 'ERROR'}
    config = load_config('vlc_mm::vlc/vlc_tiny_pretrain_scenes.py', options)
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    config.train_cfg.max_iters = updates
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        train(config, str(resume) if resume else None)
    return time.perf_counter() - start


def write_aged(early: Path, updates: int, target: Path) -> None:
    """The early checkpoint, with the counters and the log history that it would have by then."""
    checkpoint = read_checkpoint(str(early))
    hub, checkpoint['meta']['iter'] = checkpoint['message_hub'], updates
    hub['runtime_info']['vlc_mm_loop']['position'] *= updates // _EARLY
    for name, history in hub['log_scalars'].items():
        kept = np.ones(min(updates, history.max_length))
        hub['log_scalars'][name] = HistoryBuffer(kept, kept, history.max_length)
    torch.save(checkpoint, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--repeats', type=int, default=15)
    repeats = parser.parse_args().repeats
    with TemporaryDirectory() as folder:
        root = Path(folder)
        write_scenes(root, {'train': 2000, 'val': 1})
        train_until(root, _EARLY)
        times: dict[int, list[float]] = {_EARLY: [], _LATE: []}
        for done in times:
            write_aged(root / f'run/iter_{_EARLY}.pth', done, root / f'{done}.pth')
        for _ in range(repeats):
            for done, seconds in times.items():
                seconds.append(train_until(root, done + 1, root / f'{done}.pth'))
    for done, seconds in times.items():
        print(f'from update {done:<7} median {statistics.median(seconds):.2f} s')
    ratios = [late / early for early, late in zip(*times.values(), strict=True)]
    low, median, high = statistics.quantiles(ratios)
    print(f'ratio: median {median:.2f}, quartiles {low:.2f} to {high:.2f}')


if __name__ == '__main__':
    main()
