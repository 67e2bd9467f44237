import sys

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmpretrain.registry import DATASETS, MODELS, OPTIM_WRAPPERS

from tests.support import python
from vlc_mm import InputError
from vlc_mm.compat import compiled_ops
from vlc_mm.engine import mixed_precision
from vlc_mm.integration.dispatch import our_run


def test_importing_the_package_loads_no_torch():
    python('-c', 'import sys, vlc_mm.cli; assert not {"torch", "mmengine"} & set(sys.modules)')


@pytest.mark.slow
@pytest.mark.parametrize(
    'imports',
    ['import vlc_mm', 'import mmengine.runner, mmpretrain, mmcv, vlc_mm'],
    ids=['ours first', 'ours last'],
)
def test_openmmlab_imports_in_either_order(imports):
    python('-c', f'{imports}; import mmpretrain.models, mmdet.evaluation, mmdet.models')


_FORK_BESIDE_A_WOKEN_THREAD = """
import os, sys, threading, vlc_mm, mmengine.runner, torch.distributed as dist
dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)
import vlc_mm.registry, tempfile
model = dict(type='mmpretrain.VLCBackbone', arch=dict(width=8, depth=1, heads=1, mlp_width=8))
with tempfile.TemporaryDirectory() as folder:
    mmengine.runner.Runner(model, folder)
sys.setswitchinterval(100)  # The thread runs only if the forking one makes way.
for attempt in range(20):  # A busy machine may not run it in time.
    woken, finished = threading.Event(), []
    thread = threading.Thread(target=lambda: finished.append(woken.wait()))
    thread.start()
    woken.set()
    if not os.fork():
        os._exit(len(finished))
    if os.waitstatus_to_exitcode(os.wait()[1]):
        break
    thread.join()
else:
    sys.exit('Every fork came before the thread had finished.')
"""


@pytest.mark.extended
@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason='this Python forks safely')
def test_a_rank_lets_its_threads_finish_before_it_forks():
    python('-c', _FORK_BESIDE_A_WOKEN_THREAD)


def test_multimodal_data_sets_survive_the_switch():
    assert DATASETS.get('COCOCaption').__module__.startswith('mmpretrain.datasets')


def test_a_compiled_op_explains_itself():
    from mmcv.ops import nms

    with pytest.raises(RuntimeError, match=r'`nms` is compiled.*full build'):
        nms(torch.tensor([[0.0, 0, 1, 1]]), torch.ones(1), 0.5)


def test_a_compiled_mmcv_is_left_alone(monkeypatch):
    from mmcv.utils import ext_loader

    monkeypatch.setattr(ext_loader, 'load_ext', 'the real loader')
    monkeypatch.setattr(compiled_ops, 'find_spec', lambda name: object())
    compiled_ops.apply()
    assert ext_loader.load_ext == 'the real loader'


def test_bases_from_packages_resolve_and_build(tmp_path):
    file = tmp_path / 'mine.py'
    file.write_text("_base_ = ['vlc_mm::vlc/vlc_tiny_pretrain_scenes.py']")
    config = Config.fromfile(file)
    assert config.model._scope_ == 'vlc_mm'
    assert MODELS.build(config.model).backbone.width == 64
    assert DefaultScope.get_current_instance().scope_name == 'mmpretrain'
    file.write_text("_base_ = ['mmpretrain::_base_/models/resnet18.py']")
    assert Config.fromfile(file).model.backbone.depth == 18


def test_a_configs_text_follows_its_changes():
    config = Config(dict(rate=1))
    with our_run():
        assert config.pretty_text == config.pretty_text
        assert config.pretty_text.replace(' ', '') == 'rate=1\n'
        config.rate = 2
        assert config.pretty_text.replace(' ', '') == 'rate=2\n'


@pytest.mark.slow
def test_missing_libgl_names_the_remedy(tmp_path):
    (tmp_path / 'cv2.py').write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    done = python('-m', 'vlc_mm', 'quickstart', check=False, cwd=tmp_path)
    assert done.returncode == 2
    assert 'opencv-python-headless' in done.stderr
    assert 'Traceback' not in done.stderr


@pytest.mark.parametrize('wrapper_type', ['AmpOptimWrapper', 'MixedPrecisionOptimWrapper'])
def test_amp_steps_in_bf16(wrapper_type):
    layer = torch.nn.Linear(4, 1)
    before = layer.bias.item()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    wrapper = OPTIM_WRAPPERS.build(dict(type=wrapper_type, optimizer=optimizer, dtype='bfloat16'))
    if wrapper.device_type != 'cpu':
        pytest.skip('this is the patch for CPUs')
    with wrapper.optim_context(layer):
        output = layer(torch.ones(1, 4))
    wrapper.update_params(output.float().sum())
    assert output.dtype == torch.bfloat16
    assert layer.bias.item() == pytest.approx(before - 0.5)


@pytest.mark.parametrize(
    ('asked', 'device', 'native', 'expected'),
    [
        ('auto', 'cpu', False, torch.float32),
        ('auto', 'cpu', True, torch.bfloat16),
        (None, 'cpu', False, torch.bfloat16),
        ('auto', 'cuda', False, torch.float16),
        ('auto', 'cuda', True, torch.bfloat16),
        ('float32', 'cuda', True, torch.float32),
    ],
)
def test_precision_follows_the_device(monkeypatch, asked, device, native, expected):
    monkeypatch.setattr(mixed_precision, 'has_native_bf16', lambda device: native)
    assert mixed_precision.choose_dtype(asked, device) == expected


def test_an_old_torch_scales_no_loss_on_a_cpu(monkeypatch):
    monkeypatch.delattr(torch.amp, 'GradScaler', raising=False)
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.5)
    with pytest.raises(InputError, match=r"GPU alone\. Set optim_wrapper\.dtype to 'bfloat16'"):
        mixed_precision.MixedPrecisionOptimWrapper('float16', optimizer=optimizer)


def test_unknown_precision():
    with pytest.raises(InputError, match='bfloat16'):
        mixed_precision.choose_dtype('bf16', 'cpu')
