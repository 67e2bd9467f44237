"""`make test-quickstart` runs the whole quick start, which takes minutes."""

import json
from contextlib import redirect_stdout

import mmengine
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from vlc_mm.cli import main

pytestmark = pytest.mark.quickstart


@pytest.fixture(scope='module')
def quickstart(tmp_path_factory):
    folder = tmp_path_factory.mktemp('quickstart')
    with (folder / 'printed.txt').open('w') as printed, redirect_stdout(printed):
        assert main(['quickstart', '--work-dir', str(folder)]) == 0
    return folder


def test_the_quick_start_learns_and_generalises(quickstart):
    metrics = json.loads((quickstart / 'metrics.json').read_text())
    assert metrics['colour_only_accuracy'] <= 0.55
    assert metrics['box_accuracy'] >= 0.85
    assert metrics['mask_miou'] > 0.45
    assert metrics['itm_accuracy'] > 0.7
    assert metrics['mlm_accuracy'] > 0.5
    assert Image.open(quickstart / 'predictions.png').width > 1000


def test_the_command_that_it_suggests_finds_the_right_shape(quickstart, command):
    line = (quickstart / 'printed.txt').read_text().splitlines()[-1]
    [result], _ = command(f'{line.partition(" ")[2]} --json')
    found, predictions = (
        json.loads(result),
        mmengine.load(quickstart / 'grounding/predictions.json'),
    )
    asked = found['image'], found['text']
    truth = next(p['gt_bboxes'] for p in predictions if (p['img_path'], p['text']) == asked)
    assert box_iou(torch.tensor([found['box']]), torch.tensor(truth)) >= 0.5
