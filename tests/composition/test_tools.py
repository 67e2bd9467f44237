"""Configs and tools that cross packages, most in a process that has imported nothing yet."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import mmpretrain
import pytest
import torch
from matplotlib import pyplot
from mmengine.config import Config

from tests.composition.examples import PAGE, TINY, execute, save, shell, tiny_config, tools_of
from tests.manual import block
from tests.runs import Job, assert_identical, weights
from tests.support import ROOT, as_flags, python
from vlc_mm.apis import load_config, train
from vlc_mm.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow

SHORT = as_flags({'train_cfg.max_iters': 2})


def score(log):
    return re.findall(r'mask_miou: ([\d.]+)', log)[-1]


@pytest.mark.extended
def test_a_config_inherits_from_both_packages(project):
    save('mine.py', "'mmpretrain::")
    options = {**TINY, 'image_size': 48, 'train_cfg.max_epochs': 1, 'param_scheduler.1.begin': 0}
    options.update({'train_dataloader.num_workers': 0, 'val_dataloader.num_workers': 0})
    options['val_dataloader.dataset.splits'] = 'refcoco_val'
    log = shell(block(PAGE, 'bash', 'vlc-mm train'), *as_flags(options))
    assert re.search(r'Epoch\(val\) \[1\].*box_accuracy', log)
    checkpoint = read_checkpoint('work_dirs/mine/epoch_1.pth')
    # Those of MMPretrain's schedule, which no config of ours has.
    assert {group['weight_decay'] for group in checkpoint['optimizer']['param_groups']} == {0.05, 0}
    key = 'backbone.transformer.blocks.0.fc1.weight'
    moved = checkpoint['state_dict'][key] - torch.load('pretrain.pth')['state_dict'][key]
    assert 0 < moved.abs().max() < 0.02


def test_a_flat_copy_needs_no_import_first(project):
    save('mine.py', "'mmpretrain::")
    execute('flat.py')
    python(
        '-c',
        'from mmengine import Config\n'
        'try:\n'
        '    Config.fromfile("mine.py")\n'
        'except AssertionError as error:\n'
        '    assert "vlc_mm" in str(error)\n'
        'else:\n'
        '    raise SystemExit("The page says that this fails.")\n'
        'config = Config.fromfile("flat.py", import_custom_modules=False)\n'
        'assert (config.model.type, config.optim_wrapper.optimizer.lr) == ("VLCGrounding", 1e-3)',
    )


def test_mmpretrains_tool_trains_the_same_weights_as_ours(project):
    (project / 'configs').symlink_to(ROOT / 'configs')
    shell(block(PAGE, 'bash', '$MMPRETRAIN'), *SHORT, MMPRETRAIN=tools_of(mmpretrain))
    config = Path(shutil.copy(next(project.glob('work_dirs/*/*.py')), project))
    here = dict(variables=lambda rank: {'PWD': project})
    Job('train', config, '--work-dir', 'ours', **here).ends_with(0)
    theirs = weights(project / 'work_dirs/vlc_tiny_grounding_scenes', 2)
    assert_identical(weights(project / 'ours', 2), theirs)


@pytest.fixture
def tool(project, monkeypatch):
    """Runs one of MMPretrain's scripts in this process."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, 'argv', [script, *map(str, arguments)])
        runpy.run_path(f'{tools_of(mmpretrain)}/tools/{script}', run_name='__main__')

    pyplot.switch_backend('agg')
    yield run
    pyplot.close('all')


def test_browse_dataset_reads_a_copy_of_a_config_that_inherits_ours(tool):
    Path('mine.py').write_text("_base_ = 'vlc_mm::vlc/vlc_tiny_grounding_scenes.py'")
    Config.fromfile('mine.py').dump('flat.py')
    flags = ['--mode', 'original', '--show-number', '1', '--not-show', '--output-dir', 'drawn']
    tool('visualization/browse_dataset.py', 'flat.py', *flags)
    assert len(list(Path('drawn').glob('*.jpg'))) == 1


@pytest.mark.parametrize(
    'flags',
    [
        '--cfg-options train_cfg.max_iters=20',
        '--dataset-size 320 --cfg-options train_cfg.max_iters=None train_cfg.max_epochs=2',
    ],
)
def test_vis_scheduler_draws_the_warm_up_and_the_decay(tool, flags):
    tool('visualization/vis_scheduler.py', tiny_config('grounding'), '--not-show', *flags.split())
    [line] = pyplot.gca().lines
    factors = [0.5, 1, *(left / 18 for left in range(18, 0, -1))]
    assert line.get_ydata() == pytest.approx([3e-3 * factor for factor in factors])


@pytest.mark.parametrize('task', ['classification', 'grounding'])
def test_get_flops_counts_the_encoder(tool, capsys, task):
    tool('analysis_tools/get_flops.py', tiny_config(task), '--shape', 48)
    assert re.search(r'Flops: 5\.\d+M', capsys.readouterr().out)


def test_the_tools_that_read_a_finished_run(tool, capsys):
    options = {'train_cfg.max_iters': 2, 'default_hooks.logger.interval': 1}
    runner = train(load_config(tiny_config('grounding'), options))
    tool(
        'analysis_tools/analyze_logs.py',
        'plot_curve',
        f'{runner.log_dir}/vis_data/scalars.json',
        '--out',
        'loss.png',
    )
    assert Path('loss.png').is_file()
    capsys.readouterr()
    tool('misc/print_config.py', tiny_config('grounding'))
    assert 'VLCGrounding' in capsys.readouterr().out
    tool(
        'test.py',
        tiny_config('grounding'),
        f'{runner.work_dir}/iter_2.pth',
        '--out',
        'scores.json',
        '--out-item',
        'metrics',
    )
    assert 'box_accuracy' in Path('scores.json').read_text()


def test_mim_trains_and_tests_the_installed_package(project):
    if subprocess.run([sys.executable, '-c', 'import mim'], capture_output=True).returncode:
        pytest.skip('mim does not run here; `make test-oldest` has it')
    skipped = shutil.ignore_patterns('.venv*', '.git', '.*_cache', 'work_dirs', 'data', 'build')
    shutil.copytree(ROOT, project / 'source', symlinks=True, ignore=skipped)
    python('-m', 'pip', 'install', '--no-deps', '--target', 'site', './source')
    train, test = block(PAGE, 'bash', 'mim train').splitlines()
    trained = shell(train, *SHORT, PYTHONPATH=str(project / 'site'))
    assert f'{project}/site/vlc_mm/.mim/tools/train.py' in trained
    Path('run/iter_2.pth').rename('run/iter_5000.pth')
    validation = as_flags({'test_dataloader.dataset.splits': 'refcoco_val'})
    assert score(shell(test, *validation, PYTHONPATH=str(project / 'site'))) == score(trained)
