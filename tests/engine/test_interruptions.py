import errno
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from tests.runs import (
    NO_VALIDATION,
    Job,
    assert_identical,
    logged,
    wait_until,
    weights,
    write_config,
)
from tests.support import ROOT
from vlc_mm import InputError
from vlc_mm.apis import load_config, train
from vlc_mm.checkpoints import read_checkpoint
from vlc_mm.checkpoints.latest import find_latest_intact, is_intact
from vlc_mm.datasets import LoadPhoto

pytestmark = pytest.mark.slow

KILLED = dict(
    train_cfg__max_iters=40,
    default_hooks__checkpoint__interval=3,
    default_hooks__checkpoint__max_keep_ckpts=1,
    train_cfg__val_interval=20,
)


@pytest.fixture(scope='module')
def unbroken(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('unbroken')
    Job('train', write_config(folder, scenes)).ends_with(0)
    return folder


@pytest.fixture(scope='module')
def unbroken_long(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('unbroken_long')
    Job('train', write_config(folder, scenes, **KILLED)).ends_with(0)
    return folder


def optimiser_state(folder, update):
    return read_checkpoint(str(folder / f'iter_{update}.pth'))['optimizer']['state']


@pytest.mark.parametrize('workers', [0, 2])
def test_sigkill_at_random_moments_changes_no_bit(scenes, unbroken_long, tmp_path, workers):
    config = write_config(tmp_path, scenes, train_dataloader__num_workers=workers, **KILLED)
    chance, torn_saves, kills = random.Random(workers), 0, 0
    while kills < 5 or not torn_saves:
        assert kills < 12
        job, stale = Job('train', config, '--resume'), set(tmp_path.glob('.*.pth.*.partial'))
        if kills % 2:
            wait_until(lambda s=stale: set(tmp_path.glob('.*.pth.*.partial')) - s, pause=0.0005)
        else:
            wait_until(lambda j=job: j.output.count('Iter(train)') >= 4, pause=0.005)
            time.sleep(chance.random() * 0.1)
        job.kill()
        kills += 1
        torn_saves += bool(set(tmp_path.glob('.*.pth.*.partial')) - stale)
        assert all(map(is_intact, tmp_path.glob('iter_*.pth')))
    assert 'resumed epoch' in Job('train', config, '--resume').ends_with(0)
    assert_identical(weights(tmp_path, 40), weights(unbroken_long, 40))
    assert_identical(optimiser_state(tmp_path, 40), optimiser_state(unbroken_long, 40))
    assert not list(tmp_path.glob('.*.partial'))


@pytest.mark.parametrize('name', ['SIGTERM', 'SIGUSR1'])
def test_a_signal_to_rank_and_workers_saves_and_exits(scenes, unbroken, tmp_path, name):
    hooks = [dict(type='SignalSelf', update=3, name=name, group=True)]
    config = write_config(tmp_path, scenes, hooks=hooks, train_dataloader__num_workers=2)

    def attempt(job, restarts):
        slurm = {'SLURM_JOB_ID': job, 'SLURM_RESTART_COUNT': restarts}
        return Job('train', config, variables=lambda rank: slurm)

    assert 'Stopped by a signal after update 3' in attempt(7, 0).ends_with(75)
    # Slurm reruns a command even where it lacks --resume. Another job's files do not count.
    assert 'resumed' not in attempt(8, 1).ends_with(75)
    assert 'resumed epoch: 0, iter: 3' in attempt(8, 2).ends_with(0)
    assert_identical(weights(tmp_path), weights(unbroken))


def test_a_signal_to_one_rank_in_validation_stops_all_and_loses_no_score(scenes, tmp_path):
    options = dict(
        train_cfg__val_interval=3, val_dataloader__batch_size=2, val_dataloader__num_workers=1
    )
    hooks = [dict(type='SignalSelf', update=3, stage='val', rank=1, group=True)]
    Job('train', write_config(tmp_path, scenes, hooks=hooks, **options), ranks=2).ends_with(75)
    assert (tmp_path / 'iter_3.pth').exists()
    assert not any('mlm_loss' in row for row in logged(tmp_path))
    Job('train', write_config(tmp_path, scenes, **options), '--resume', ranks=2).ends_with(0)
    assert [row['step'] for row in logged(tmp_path) if 'mlm_loss' in row] == [3, 6]


def test_ranks_leave_together_and_no_later_signal_changes_the_status(scenes, tmp_path):
    # srun sends SIGTERM to all tasks once one has exited, and reports a death before any status.
    hooks = [dict(type='SignalSelf', update=2), dict(type='SlowUpload')]
    command = [ROOT / 'tools/dist_train.sh', write_config(tmp_path, scenes, hooks=hooks), '2']
    variables = {**os.environ, 'PYTHON': sys.executable}
    with subprocess.Popen(command, env=variables, start_new_session=True) as launcher:

        def has_ended_under_signals():
            if (tmp_path / 'iter_2.pth').exists():
                os.killpg(launcher.pid, signal.SIGTERM)
            return launcher.poll() is not None

        try:
            wait_until(has_ended_under_signals, pause=0.0005)
        finally:
            launcher.kill()
    exits = [json.loads((tmp_path / f'exit_{rank}.json').read_text()) for rank in range(2)]
    assert (launcher.returncode, exits) == (75, [dict(uploaded=True, in_group=False)] * 2)


def test_resuming_far_in_reads_only_what_it_trains_on(scenes, unbroken, tmp_path, monkeypatch):
    checkpoint = read_checkpoint(str(unbroken / 'iter_2.pth'))
    done = 10**10  # Anything that walked past samples would never finish.
    checkpoint['meta']['iter'] = done
    checkpoint['message_hub']['runtime_info']['vlc_mm_loop']['position'] = 8 * done
    torch.save(checkpoint, tmp_path / 'far.pth')
    loads, transform = [], LoadPhoto.transform
    monkeypatch.setattr(LoadPhoto, 'transform', lambda *a: loads.append(1) or transform(*a))
    config = write_config(tmp_path, scenes, train_cfg__max_iters=done + 2, **NO_VALIDATION)
    assert train(load_config(config), str(tmp_path / 'far.pth')).iter == done + 2
    assert len(loads) == 2 * 8


@pytest.mark.parametrize('damage', ['cut short', 'one flipped bit', 'empty'])
def test_resume_falls_back_to_the_last_whole_checkpoint(scenes, unbroken, tmp_path, damage):
    for name in ('iter_2.pth', 'iter_4.pth', 'iter_6.pth', 'last_checkpoint'):
        shutil.copy(unbroken / name, tmp_path)
    content = bytearray((tmp_path / 'iter_6.pth').read_bytes())
    content[content.index(weights(unbroken)['itm_head.classifier.weight'].numpy().tobytes())] ^= 1
    kept = {'cut short': len(content) // 2, 'one flipped bit': len(content), 'empty': 0}[damage]
    (tmp_path / 'iter_6.pth').write_bytes(content[:kept])
    config = write_config(tmp_path, scenes)
    with pytest.raises(InputError, match=r'iter_6\.pth is cut short or damaged'):
        train(load_config(config), str(tmp_path / 'iter_6.pth'))
    printed = Job('train', config, '--resume').ends_with(0)
    assert f'iter_6.pth is cut short or damaged. Resuming from {tmp_path}/iter_4.pth' in printed
    assert_identical(weights(tmp_path), weights(unbroken))


def test_which_checkpoint_is_the_latest(tmp_path):
    assert find_latest_intact(str(tmp_path / 'new')) == (None, [])
    for step in (9, 10, 500):
        torch.save({}, tmp_path / f'iter_{step}.pth')
    (tmp_path / 'last_checkpoint').write_text('')
    assert find_latest_intact(str(tmp_path))[0] == str(tmp_path / 'iter_500.pth')
    (tmp_path / 'last_checkpoint').write_text('/before/the/move/iter_10.pth')
    assert find_latest_intact(str(tmp_path))[0] == str(tmp_path / 'iter_10.pth')
    for step in (9, 10):
        (tmp_path / f'iter_{step}.pth').write_text('')
    with pytest.raises(InputError, match='Every checkpoint is cut short'):
        find_latest_intact(str(tmp_path))
    (out := tmp_path / 'out' / tmp_path.name).mkdir(parents=True)
    torch.save({}, out / '07.pt')
    assert find_latest_intact(str(tmp_path), str(out.parent), '{:02d}.pt')[0] == str(out / '07.pt')


@pytest.mark.parametrize('hook_type', ['SafeCheckpointHook', 'CheckpointHook'])
def test_a_full_disk_leaves_the_previous_checkpoint(scenes, unbroken, tmp_path, hook_type):
    hook = dict(_delete_=True, type=hook_type, by_epoch=False, interval=2, max_keep_ckpts=1)
    config = load_config(write_config(tmp_path, scenes, default_hooks__checkpoint=hook))
    shutil.copy(unbroken / 'iter_2.pth', tmp_path)
    # The kernel then refuses a write half-way through a checkpoint, as a full disk does.
    limits, half = resource.getrlimit(resource.RLIMIT_FSIZE), unbroken / 'iter_2.pth'
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (half.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(InputError, match=rf'iter_4.pth could not be written.*{errno.EFBIG}'):
            train(config, 'auto')
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [file.name for file in tmp_path.glob('*iter_*')] == ['iter_2.pth']
    assert is_intact(tmp_path / 'iter_2.pth')
    train(config, 'auto')
    assert [file.name for file in tmp_path.glob('*iter_*')] == ['iter_6.pth']


scales_on_a_cpu = pytest.mark.skipif(
    torch.__version__ < '2.3', reason='this torch has no CPU scaler'
)


@scales_on_a_cpu
def test_the_loss_scaler_resumes(scenes, tmp_path):
    scaling = dict(dtype='float16', loss_scale=dict(init_scale=2.0**20, growth_interval=2))
    for name, resume in (('whole', None), ('resumed', str(tmp_path / 'whole/iter_4.pth'))):
        config = write_config(tmp_path / name, scenes, optim_wrapper=scaling, **NO_VALIDATION)
        runner = train(load_config(config), resume)
        assert runner.optim_wrapper.loss_scaler.get_scale() < 2**20
    assert logged(tmp_path / 'resumed')[0]['step'] == 5
    whole, resumed = (read_checkpoint(f'{tmp_path}/{n}/iter_6.pth') for n in ('whole', 'resumed'))
    assert whole['optimizer']['loss_scaler'] == resumed['optimizer']['loss_scaler']
    assert_identical(dict(whole['state_dict']), dict(resumed['state_dict']))


@scales_on_a_cpu
def test_a_scale_that_always_overflows_stops_the_run(scenes, tmp_path):
    scaling = dict(dtype='float16', loss_scale=2.0**40)
    config = write_config(tmp_path, scenes, optim_wrapper=scaling, train_cfg__max_iters=99)
    with pytest.raises(InputError, match=r'34 update.*finite but the gradient is not'):
        train(load_config(config, {'train_cfg.global_batch_size': 1}))


def test_a_resumed_run_takes_the_rate_from_its_config(scenes, unbroken, tmp_path):
    config = write_config(tmp_path, scenes, optim_wrapper__optimizer__lr=2e-4)
    train(load_config(config), str(unbroken / 'iter_4.pth'))
    ours, theirs = ([row['lr'] for row in logged(f) if 'lr' in row] for f in (tmp_path, unbroken))
    assert ours == pytest.approx([rate / 10 for rate in theirs[4:]])


def test_a_streak_of_non_finite_losses_stops_with_a_diagnosis(scenes, tmp_path):
    hooks = [dict(type='PoisonLoss', updates=[1, 2, 4, 5, 6])]
    config = write_config(tmp_path, scenes, hooks=hooks, train_cfg__max_skipped_updates=3)
    facts = r'3 update\(s\) in a row, up to update 6.*loss_mlm is nan.*largest weight.*\.jpg'
    with pytest.raises(InputError, match=facts):
        train(load_config(config))
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path, 4).values())


def test_ruined_weights_are_never_saved(scenes, tmp_path):
    optimizer = dict(_delete_=True, type='SGD', lr=3e38, weight_decay=10.0)
    options = dict(optim_wrapper__optimizer=optimizer, default_hooks__checkpoint__interval=1)
    with pytest.raises(InputError, match='not finite after update 1, which was not saved'):
        train(load_config(write_config(tmp_path, scenes, **options)))
    assert not list(tmp_path.glob('*.pth'))
