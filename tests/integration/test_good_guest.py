"""Importing vlc_mm changes nothing for other people's models, and ours need none of our tools."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.infer import BaseInferencer
from mmpretrain.registry import MODELS
from PIL import Image

from tests.support import python
from vlc_mm.engine import SafeCheckpointHook
from vlc_mm.integration.dispatch import in_our_run, uses_vlc_mm
from vlc_mm.models import VLCBackbone

pytestmark = pytest.mark.slow

LOADS = ('resume', 'url', 'folder', 'get_model', 'init_cfg')
BACKBONE = dict(type='VLCBackbone', arch=dict(width=8, depth=1, heads=1, mlp_width=8), img_size=32)


def observe(folder, *arguments):
    for colour in ('red', 'blue'):
        (folder / 'images' / colour).mkdir(parents=True)
        Image.new('RGB', (32, 32), colour).save(folder / 'images' / colour / 'a.png')
    python(Path(__file__).with_name('observe_run.py'), *arguments, cwd=folder, no_proxy='*')
    return json.loads((folder / 'observed.json').read_text())


def test_a_stock_classifier_runs_the_same_with_and_without_the_import(tmp_path):
    reference = observe(tmp_path / 'without', 'stock')
    assert [reference[name] for name in LOADS] == ['local', 'http', 'not found', 'local', 'local']
    assert (reference['port'], reference['cache']) == ('29500', ['iter_2.pth'])
    assert observe(tmp_path / 'with', 'stock', 'vlc_mm.registry') == reference


@pytest.mark.extended
def test_our_backbone_gets_our_loader_saving_and_launcher_under_a_stock_runner(tmp_path):
    observed = observe(tmp_path, 'ours', 'vlc_mm.registry')
    assert {observed[name] for name in LOADS} == {'vlc_mm'}
    assert re.fullmatch(r'[0-9a-f]{8}-iter_2\.pth', *observed['cache'])
    assert observed['renamed'] == ['config.py', 'iter_1.pth', 'iter_2.pth']
    assert (observed['port'], observed['reformatted']) == ('15007', 0)
    assert bool(observed['fork_handlers']) == (sys.version_info < (3, 12))


class TheirBackbone(VLCBackbone):
    pass


@pytest.mark.parametrize(
    ('node', 'scope', 'expected'),
    [
        (dict(type='ImageClassifier', backbone=dict(type='ResNet')), 'mmpretrain', False),
        (dict(type='ImageClassifier', backbone=BACKBONE), 'mmpretrain', True),
        (dict(type='SelfRetrievalCaptioner'), 'mmpretrain', True),
        ([dict(type='ThroughputHook')], 'mmdet', False),  # A namesake of theirs.
        ([dict(type='mmpretrain.ThroughputHook')], 'mmdet', True),
        (dict(_scope_='vlc_mm', hook=dict(type='ThroughputHook')), 'mmdet', True),
        (dict(type=TheirBackbone), None, True),
        ([SafeCheckpointHook()], None, True),
        (torch.nn.Linear(1, 1), None, False),
    ],
)
def test_what_counts_as_ours(node, scope, expected):
    assert uses_vlc_mm(node, scope) is expected


@pytest.mark.parametrize(('model', 'expected'), [(BACKBONE, True), (dict(type='LeNet5'), False)])
def test_an_inferencer_of_mmengines_reads_our_models_with_our_loader(model, expected):
    class Inferencer(BaseInferencer):
        _init_pipeline = _init_collate = _init_visualizer = lambda self, cfg: None
        postprocess = visualize = None

        def _init_model(self, cfg, weights, device):
            self.read_as_ours = in_our_run.get()
            return MODELS.build(cfg.model)

    config = Config(dict(model=model, default_scope='mmpretrain'))
    assert Inferencer(config).read_as_ours is expected
    assert not in_our_run.get()
