"""The examples of docs/training.md as they are written. Only the runs' lengths shrink."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.manual import block, blocks
from tests.runs import weights
from vlc_mm import apis
from vlc_mm.cli import main
from vlc_mm.export.summary import describe

pytestmark = pytest.mark.slow
PAGE = 'docs/training.md'
MINE, *ADDITIONS = blocks(PAGE, 'python')
# A text that identifies each addition to mine.py, and a text that its run must log.
EFFECTS = {
    'lr=1e-3': 'peak: 0.001\n',
    'WarmupCosineLR': "type='WarmupCosineLR'",
    'lr_mult': 'peak: 0.0003 to 0.003\n',
    'layer_decay_rate': f'peak: {0.003 * 0.75**5:.3g} to 0.003\n',
    'global_batch_size': '64 = 1 rank(s) x 16 at once x 4 step(s)',
    'frozen_stages=2)': 'frozen_stages=2',
    'StemCacheHook': 'stem_features',
    'save_best': 'Best checkpoint: ',
    'EarlyStoppingHook': 'EarlyStoppingHook',
    'EMAHook': 'EMAHook',
}


@pytest.fixture(autouse=True)
def reader(desk, scenes, monkeypatch):
    def shorten(path, options, load=apis.load_config):
        config = load(path, options)
        config.train_cfg.max_iters = 2 if 'train_cfg.max_iters' in options else 1
        return config

    monkeypatch.setattr(apis, 'load_config', shorten)
    shutil.copytree(scenes, 'work_dirs/quickstart/data')
    shutil.copy('pretrain.pth', 'work_dirs/quickstart')
    Path('mine.py').write_text(MINE)


def run(containing):
    assert main(shlex.split(block(PAGE, 'bash', containing).replace('\\\n', ''))[1:]) == 0


def read_log(folder):
    return max(Path(folder).glob('*/*.log')).read_text()


@pytest.mark.parametrize('addition', ADDITIONS, ids=list(EFFECTS))
def test_an_addition_to_the_config(addition):
    [effect] = [effect for text, effect in EFFECTS.items() if text in addition]
    Path('mine.py').write_text(MINE + addition)
    assert main(['train', 'mine.py', '--work-dir', 'run']) == 0
    assert effect in read_log('run')
    assert bool(describe('run').get('ema')) == ('EMAHook' in addition)
    assert any(Path('run').glob('stem_features/*')) == ('StemCacheHook' in addition)


def test_the_commands():
    assert len(blocks(PAGE, 'bash')) == 5
    run('image_size=64')
    run('--resume\n')
    run('lr=5e-4')
    assert 'peak: 0.0005\n' in read_log('run') and 'Updates: 2 (1 done)' in read_log('run')
    run('--auto-scale-lr')
    assert 'peak: 0.006\n' in read_log('scaled')
    run('mim_head=None')
    assert not any(key.startswith('mim_head.') for key in weights(Path('no_mim'), 1))
