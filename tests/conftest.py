import atexit
import os
import shutil
import tempfile

# These tests compare runs bit for bit, which GPU kernels do not allow.
os.environ['CUDA_VISIBLE_DEVICES'] = ''
os.environ['OMP_NUM_THREADS'] = '1'
os.environ['VLC_MM_CACHE'] = tempfile.mkdtemp()
atexit.register(shutil.rmtree, os.environ['VLC_MM_CACHE'], ignore_errors=True)

import pytest
import torch
from hypothesis import settings
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed

import vlc_mm.registry  # noqa: F401
from tests.support import ROOT
from vlc_mm.datasets.scenes import write_scenes

settings.register_profile('seeded', derandomize=True, deadline=None, max_examples=40)
settings.load_profile('seeded')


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


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
