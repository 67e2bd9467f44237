"""Random sequences of training, resuming, testing and killing lose no checkpoint."""

import hashlib
import os
import random
import re
import signal

import pytest

from tests.engine.work_folders import BEST, snapshot
from tests.runs import Job, write_config
from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.checkpoints.io import locate_checkpoint

pytestmark = pytest.mark.slow


def list_weights(folder):
    """A hash of the weights in each checkpoint. Saving a new best rewrites the latest's notes."""
    hashes = {}
    for file in folder.rglob('*.pth'):
        tensors = read_checkpoint(str(file))['state_dict'].values()
        content = b''.join(tensor.numpy().tobytes() for tensor in tensors)
        hashes[file] = (file.name, hashlib.sha256(content).hexdigest())
    return hashes


def update_of(file):
    return int(re.search(r'(\d+)\.pth', file.name)[1])


def may_retire(file, folder):
    """The retention setting, written plainly: the latest two checkpoints and the best stay."""
    is_best = file.name.startswith('best')
    rivals = folder.glob('best_*.pth' if is_best else 'iter_*.pth')
    newer = [rival for rival in rivals if update_of(rival) > update_of(file)]
    return file.parent == folder and len(newer) >= (1 if is_best else 2)


FURTHER_SEEDS = [
    pytest.param(seed, marks=pytest.mark.extended)
    for seed in range(1, int(os.environ.get('VLC_MM_TEST_SEEDS', 2)))
]


@pytest.mark.parametrize('seed', [0, *FURTHER_SEEDS])
def test_random_sequences_lose_no_checkpoint(scenes, tmp_path, seed):
    rng, folders = random.Random(seed), [tmp_path / 'a', tmp_path / 'b']
    actions = ['rerun', 'resume', 'branch', 'test'] * 2 + ['train', 'branch']
    rng.shuffle(actions)
    history = []
    for number, action in enumerate(['train', *actions]):
        folder, other = rng.sample(folders, 2)
        before, untouched = list_weights(tmp_path), snapshot(other)
        resumable = sorted(file for file in before if file.name.startswith('iter'))
        source = rng.choice(resumable) if resumable else None
        latest = max(folder.glob('iter_*.pth'), key=update_of, default=None)
        start = {'resume': latest, 'branch': source}.get(action)
        length = (update_of(start) if start else 0) + rng.choice([2, 3, 6])
        kill = number > 0 and action != 'test' and rng.random() < 0.35
        hooks = [dict(type='SignalSelf', update=length, name='SIGKILL')] if kill else []
        config = write_config(
            tmp_path / 'configs',
            scenes,
            hooks=hooks,
            work_dir=str(folder),
            load_from=str(folder) if action == 'rerun' and latest else None,
            train_cfg__max_iters=length,
            optim_wrapper__optimizer__lr=1e-3 * (1 + number),  # No two runs have equal weights.
            default_hooks__checkpoint__max_keep_ckpts=2,
            default_hooks__checkpoint__prefer_best=True,
            **BEST,
        )
        history.append((action, folder.name, start, length, kill))
        if action == 'test':
            Job('test', config, source).ends_with(0)
        else:
            flags = {'resume': ['--resume'], 'branch': ['--resume', source]}.get(action, [])
            Job('train', config, *flags).ends_with(-signal.SIGKILL if kill else 0)
        assert snapshot(other) == untouched, history
        remaining = set(list_weights(folder).values())
        continued = latest is not None and start == latest
        for file, identity in before.items():
            if folder in file.parents and identity not in remaining:
                assert continued and may_retire(file, folder), (file, history)
        if action != 'test' and not kill:
            assert (folder / f'iter_{length}.pth').exists(), history
            assert locate_checkpoint(str(folder)).parent == folder, history
