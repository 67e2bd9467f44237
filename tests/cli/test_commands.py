import mmengine
import pytest
import torch
from pycocotools import mask as coco_mask
from torchvision.ops import box_iou

from tests.support import GROUNDING, PRETRAIN, ROOT, as_flags, python, scene_options
from vlc_mm.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def quickstart(tmp_path_factory):
    """Too short to learn much; test_quickstart.py checks the full run."""
    folder = tmp_path_factory.mktemp('quickstart')
    assert main(['quickstart', '--work-dir', str(folder), '--scale', '0.04']) == 0
    return folder


def test_its_files_serve_the_test_tool(quickstart, tmp_path):
    out, pictures = tmp_path / 'new/predictions.pkl', tmp_path / 'pictures'
    printed = python(
        ROOT / 'tools/test.py', quickstart / 'grounding.py', quickstart / 'grounding.pth',
        '--work-dir', tmp_path, '--out', out, '--show-dir', pictures, '--interval', 40,
        '--cfg-options', 'model.tokenizer=absent.txt', HF_HUB_OFFLINE='1',
    ).stdout  # fmt: skip
    predictions = mmengine.load(out)
    boxes = (torch.tensor([p[key][0] for p in predictions]) for key in ('pred_bboxes', 'gt_bboxes'))
    accuracy = (box_iou(*boxes).diag() >= 0.5).double().mean().item()
    assert accuracy == pytest.approx(mmengine.load(quickstart / 'metrics.json')['box_accuracy'])
    assert f'box_accuracy: {accuracy:.4f}' in printed
    assert coco_mask.decode(predictions[0]['pred_masks'][0]).shape == (64, 64)
    assert len(list(pictures.iterdir())) == -(-len(predictions) // 40)


def test_metrics_file_in_half_precision(quickstart, tmp_path):
    arguments = [str(quickstart / 'grounding.py'), str(quickstart / 'grounding.pth'), '--amp']
    out = ['--out', str(tmp_path / 'scores.json'), '--out-item', 'metrics']
    assert main(['test', *arguments, *out, '--work-dir', str(tmp_path)]) == 0
    half, full = mmengine.load(tmp_path / 'scores.json'), mmengine.load(quickstart / 'metrics.json')
    assert 0 < abs(half['mask_miou'] - full['mask_miou']) < 0.02


def test_one_command_starts_and_then_resumes(scenes, tmp_path, capsys):
    def train(updates):
        options = scene_options(scenes, **{'train_cfg.max_iters': updates})
        flags = ['--resume', '--amp', '--no-validate', '--work-dir', str(tmp_path)]
        assert main(['train', PRETRAIN, *flags, *as_flags(options)]) == 0
        return sorted(tmp_path.glob('*/*.log'))[-1].read_text()

    assert 'bfloat16' in train(2)
    assert 'resumed epoch: 0, iter: 2' in train(3)
    assert (tmp_path / 'iter_3.pth').exists()


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('test {q}/grounding.py {q}/pretrain.pth', 'holds VLCPretraining weights'),
        ('test {q}/pretrain.py {q}/grounding.pth', 'holds VLCGrounding weights'),
        ('test {q}/grounding.py {q}/absent.pth', 'absent.pth does not exist'),
        ('test {q}/grounding.py {q}/metrics.json', 'not a pickle'),
        ('test {q}/absent.py {q}/grounding.pth', 'absent.py cannot be read'),
        ('test {q}/grounding.py {q}/grounding.pth --out a.csv', '.json'),
        ('test {q}/pretrain.py {q}/pretrain.pth --show-dir x', 'nothing to draw'),
        (
            'test {q}/grounding.py {q}/grounding.pth '
            '--cfg-options test_dataloader.dataset.splits=dev',
            "no split 'dev'",
        ),
        ('train {q}/grounding.py --resume {q}/grounding.pth', 'no training state'),
        ('train {q}/grounding.py --cfg-options data_root=nowhere', 'refs(unc).p'),
        ('train {q}/grounding.py --cfg-options data_root', 'KEY=VALUE'),
        ('train {q}/grounding.py --cfg-options max_iters=1', 'mean train_cfg.max_iters?'),
        ('train {q}/grounding.py --cfg-options dataroot=x', 'mean data_root?'),
        ('train {q}/grounding.py --cfg-options model.backbone.drop_path=1', 'drop_path_rate?'),
        ('train {q}/grounding.py --cfg-options image_size=big', '[height,width]'),
        ('train {q}/pretrain.py --cfg-options default_hooks.checkpoint.by_epoch=True', 'by epoch'),
        ('train {q}/grounding.py --launcher pytorch', 'torchrun'),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(quickstart, tmp_path, capsys, arguments, message):
    assert main([*arguments.format(q=quickstart).split(), '--work-dir', str(tmp_path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_error_in_a_loader_worker_is_one_line_too(tmp_path, capsys):
    from vlc_mm.datasets.scenes import write_scenes

    write_scenes(tmp_path, {'train': 2, 'val': 1})
    next((tmp_path / 'train2014').glob('*02.jpg')).write_text('not a photo')
    settings = {'load_from': None, 'train_cfg.max_iters': 1, 'val_dataloader.num_workers': 1}
    options = scene_options(tmp_path, **settings)
    assert main(['train', GROUNDING, '--work-dir', str(tmp_path), *as_flags(options)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f'error: The image {tmp_path}')
