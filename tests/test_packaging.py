"""The built wheel, used outside the checkout."""

import json
import os
import re
import shutil
import subprocess

import pytest
from PIL import Image

from tests.manual import block
from tests.support import ROOT, python, small_siglip, write_lines

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp('wheel')
    skipped = shutil.ignore_patterns(
        '.venv*', '.git', '.*_cache', 'work_dirs', 'data', 'build', '*.egg-info'
    )
    source = shutil.copytree(ROOT, folder / 'source', symlinks=True, ignore=skipped)
    python('-m', 'build', '--outdir', folder, source)
    [wheel] = folder.glob('*-py3-none-any.whl')
    python('-m', 'pip', 'install', '--no-deps', '--no-index', '--target', folder / 'site', wheel)
    shutil.rmtree(source)
    return folder / 'site'


@pytest.mark.extended
def test_the_quick_start_and_its_report(site, tmp_path):
    outside = dict(cwd=tmp_path, PYTHONPATH=f'{site}:{ROOT}/tests/startup', HF_HUB_OFFLINE='1')
    assert str(site) in python('-c', 'import vlc_mm; print(vlc_mm.__file__)', **outside).stdout
    python(site / 'bin/vlc-mm', 'quickstart', '--scale', '0.002', **outside)
    metrics = json.loads((tmp_path / 'work_dirs/quickstart/metrics.json').read_text())
    assert all(0 <= value <= 1 for value in metrics.values())
    assert (site / 'vlc_mm/.mim/tools/train.py').is_file()
    templates = 'vlc_mm/visualization/report/templates'
    assert os.listdir(site / templates) and {*os.listdir(site / templates)} == {
        *os.listdir(ROOT / templates)
    }


def test_the_readmes_commands_for_your_own_photos(site, tmp_path):
    small_siglip(tmp_path / 'siglip')  # tests/models/test_siglip.py loads the published one.
    record = json.loads(block('README.md', 'json', 'bbox'))
    (tmp_path / 'my_data/photos').mkdir(parents=True)
    Image.radial_gradient('L').save(tmp_path / 'my_data' / record['image'])
    Image.radial_gradient('L').resize((300, 200)).save(tmp_path / 'photo.jpg')
    for split in ('train', 'val'):
        write_lines(tmp_path / f'my_data/{split}.jsonl', [record])

    train, ground = block('README.md', 'bash', 'my_data').splitlines()
    short = 'image_size=32 train_cfg.max_iters=1 train_cfg.global_batch_size=1'
    short += ' model.init_cfg.checkpoint=siglip'
    paths = dict(PYTHONPATH=str(site), PATH=f'{site / "bin"}{os.pathsep}{os.environ["PATH"]}')
    done = subprocess.run(
        ['bash', '-ec', f'{train} {short} default_hooks.checkpoint.save_optimizer=False\n{ground}'],
        cwd=tmp_path, env={**os.environ, **paths}, capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(r"photo.jpg  'the dog on the left'  box \[.*\]  score", done.stdout)
    assert Image.open(tmp_path / 'dog.png').width > 600
    shutil.rmtree(tmp_path / 'run')
