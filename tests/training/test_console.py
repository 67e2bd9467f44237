"""The console shows the plan, progress, scores and real warnings. The log file keeps everything."""

import re
import warnings
from types import SimpleNamespace

import pytest
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from tests.runs import Job, write_config
from vlc_mm.apis import evaluate, load_config, train
from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.training import summary_hook

pytestmark = pytest.mark.slow
DETAILS = ('System environment', 'Config:\n', 'Hooks will be executed', 'paramwise_options')
DECAY = dict(optim_wrapper__paramwise_cfg=dict(_delete_=True, flat_decay_mult=0.0))


@HOOKS.register_module(force=True)
class Chatty(Hook):
    def before_train(self, runner):
        runner.logger.info('Config: a line of my own')
        print_log('Printed by my hook', 'current')

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        warnings.warn('Mind the step', stacklevel=1)
        library = 'site-packages/mmengine/model/a.py'
        warnings.warn_explicit('An old call', FutureWarning, library, 1)


@HOOKS.register_module(force=True)
class SlowToPrepare(Hook):
    now = 0

    def before_train(self, runner):
        SlowToPrepare.now += 90


def read_log(folder):
    return sorted(folder.glob('*/*.log'))[-1].read_text()


@pytest.mark.parametrize('ranks', [1, 2])
def test_the_console_is_short_and_the_file_is_whole(scenes, tmp_path, ranks):
    options = dict(default_hooks__logger__interval=4, default_hooks__checkpoint__interval=100)
    options.update(default_hooks__checkpoint__save_best='mlm_loss', **DECAY)
    config = write_config(tmp_path, scenes, hooks=[dict(type='Chatty')], **options)
    printed = Job('train', config, '--custom-imports', __file__, ranks=ranks).ends_with(0)
    log = read_log(tmp_path)

    assert len(printed.splitlines()) < 35 and 'Warning: ' not in printed, printed
    for detail in (*DETAILS, 'FileClient', 'An old call'):
        assert detail in log and detail not in printed
    moments = read_checkpoint(str(tmp_path / 'iter_6.pth'))['optimizer']['state'].values()
    count = sum(moment['exp_avg'].numel() for moment in moments)
    for fact in (
        f'Model: VLCPretraining on VLCEncoder, {count:,} parameters',
        'Weights: random\nTraining data: 72 samples from',
        'Validation data: 15 samples from',
        f'Work directory: {tmp_path}\n',
        f'Global batch: 8 = {ranks} rank(s)',
        'Config: a line of my own',
        'Printed by my hook',
        ' - Mind the step\n',
        'mlm_accuracy: ',
        f'Latest checkpoint: {tmp_path}/iter_6.pth\n',
        f'Best checkpoint: {tmp_path}/best_mlm_loss_iter_6.pth (mlm_loss ',
    ):
        assert printed.count(fact) == 1 and fact in log, fact
    assert re.findall(r'Iter\(train\) \[(\d)/6\].*eta: ', printed) == ['1', '4', '6']


def test_a_test_is_as_short(scenes, shelf, tmp_path, capsys):
    evaluate(load_config(write_config(tmp_path, scenes)), shelf / 'pretrain.pth')
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 15, printed
    assert 'Test data: 21 samples' in printed and 'Training data' not in printed
    assert re.search(r'Iter\(test\) \[1/1\] +mlm_loss: ', printed)
    assert 'Loads checkpoint' in read_log(tmp_path) and 'Loads checkpoint' not in printed


def test_debug_and_a_stock_runner_show_everything(scenes, tmp_path, capsys):
    config = load_config(write_config(tmp_path, scenes, train_cfg__max_iters=1, **DECAY))
    config.log_level = 'DEBUG'
    train(config)
    printed = capsys.readouterr().out
    assert all(detail in printed for detail in DETAILS)
    config.update(log_level='INFO', experiment_name='stock')
    Runner.from_cfg(config)
    assert 'System environment' in capsys.readouterr().out


def test_a_caller_can_still_record_warnings(scenes, tmp_path):
    config = write_config(tmp_path, scenes, hooks=[dict(type='Chatty')], train_cfg__max_iters=1)
    with pytest.warns(UserWarning, match='Mind the step'):
        train(load_config(config))


def test_the_duration_includes_preparation_such_as_caching(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(summary_hook, 'time', SimpleNamespace(monotonic=lambda: SlowToPrepare.now))
    train(load_config(write_config(tmp_path, scenes, hooks=[dict(type='SlowToPrepare')])))
    assert 'after 0:01:30.' in read_log(tmp_path)
