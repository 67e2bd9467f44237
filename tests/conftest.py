import atexit
import os
import runpy
import shlex
import shutil
import signal
import tempfile

# These tests compare runs bit for bit, which GPU kernels do not allow.
if not os.environ.get('VLC_MM_TEST_GPU'):
    os.environ['CUDA_VISIBLE_DEVICES'] = ''
os.environ['OMP_NUM_THREADS'] = '1'
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
os.environ['VLC_MM_CACHE'] = tempfile.mkdtemp()
atexit.register(shutil.rmtree, os.environ['VLC_MM_CACHE'], ignore_errors=True)
_STARTUP = os.path.join(os.path.dirname(__file__), 'startup')
os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, [os.environ.get('PYTHONPATH'), _STARTUP]))
runpy.run_path(os.path.join(_STARTUP, 'sitecustomize.py'))

import pytest
import torch
from hypothesis import settings
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed

import vlc_mm.registry  # noqa: F401
from tests.shelf import fill_shelf
from tests.support import ROOT, skip_overheads
from vlc_mm.cli import main
from vlc_mm.datasets.scenes import write_scenes
from vlc_mm.models import FrozenViTEncoder, SigLIPEncoder, VLCEncoder

settings.register_profile('seeded', derandomize=True, deadline=None, max_examples=40)
settings.load_profile('seeded')


@pytest.fixture(scope='session', autouse=True)
def without_overheads():
    skip_overheads()


@pytest.fixture(autouse=True)
def seeded():
    set_random_seed(0)
    init_default_scope('mmpretrain')


@pytest.fixture(scope='session')
def real_data():
    folder = ROOT.parent / 'shared' / 'data'
    if not folder.is_dir():
        pytest.skip('the samples of real data are not beside this checkout')
    return folder


@pytest.fixture(scope='session')
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp('scenes')
    write_scenes(root, {'train': 24, 'val': 5, 'testA': 7})
    return root


@pytest.fixture(scope='session')
def shelf(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('shelf')
    fill_shelf(folder, scenes)
    return folder


@pytest.fixture
def desk(shelf, tmp_path, monkeypatch):
    """A working folder with a copy of the shelf."""
    shutil.copytree(shelf, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('VLC_MM_CACHE', str(tmp_path / 'cache'))
    return tmp_path


@pytest.fixture
def command(capsys):
    """Runs a line of `vlc-mm`, and returns the lines of its standard output and error."""

    def run(line, status=0):
        capsys.readouterr()
        ended, printed = main(shlex.split(line)), capsys.readouterr()
        assert ended == status, printed.err
        return printed.out.splitlines(), printed.err.splitlines()

    return run


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def stems(monkeypatch):
    """How many photos and texts have gone through a stem."""
    counts = dict(image_stem=0, text_stem=0)

    def counted(stem):
        def run(self, inputs, *rest, **options):
            counts[stem.__name__] += len(inputs)
            return stem(self, inputs, *rest, **options)

        return run

    for kind in (FrozenViTEncoder, SigLIPEncoder, VLCEncoder):
        for name in counts:
            monkeypatch.setattr(kind, name, counted(getattr(kind, name)))
    return counts
