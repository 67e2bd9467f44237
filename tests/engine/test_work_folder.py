"""No ordinary use of a work directory loses a checkpoint or a user's file."""

import errno
import fcntl
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from tests.engine.work_folders import BEST, snapshot
from tests.runs import NO_VALIDATION, Job, assert_identical, wait_until, weights, write_config
from tests.support import GROUNDING
from vlc_mm import InputError
from vlc_mm.apis import load_config, train
from vlc_mm.checkpoints.io import locate_checkpoint
from vlc_mm.checkpoints.latest import find_latest_intact
from vlc_mm.engine.folder_lock import lock_folder

pytestmark = pytest.mark.slow


def run(folder, scenes, resume=None, hooks=(), **options):
    config = write_config(folder, scenes, hooks=hooks, **options)
    return train(load_config(config), resume and str(resume))


def names(folder, pattern='*.pth'):
    return sorted(file.name for file in folder.glob(pattern))


@pytest.fixture(scope='module')
def finished(scenes, tmp_path_factory):
    """Six updates, whose best validation was the last."""
    folder = tmp_path_factory.mktemp('finished')
    run(folder, scenes, hooks=[dict(type='ScriptedScores', best=6)], **BEST)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / 'run'))


@pytest.mark.parametrize('from_itself', [False, True])
def test_a_second_run_moves_the_first_aside_whole(folder, scenes, capsys, from_itself):
    (folder / 'notes.txt').write_text('mine')
    before = snapshot(folder)
    start = str(folder) if from_itself else None
    options = dict(train_cfg__max_iters=2, optim_wrapper__optimizer__lr=0.0)
    run(folder, scenes, load_from=start, **options, **NO_VALIDATION)
    earlier = folder / 'earlier_run_1'
    assert f'moved to {earlier}' in capsys.readouterr().out
    moved = snapshot(earlier)
    assert set(before) - set(moved) == {'notes.txt', 'config.py'}
    assert [name for name in moved if moved[name] != before[name]] == ['last_checkpoint']
    assert locate_checkpoint(str(earlier)) == earlier / 'iter_6.pth'
    assert names(folder) == ['iter_2.pth']
    key = 'itm_head.classifier.weight'
    assert weights(folder, 2)[key].equal(weights(earlier)[key]) == from_itself

    run(folder, scenes, 'auto', train_cfg__max_iters=8, **NO_VALIDATION)
    assert snapshot(earlier) == moved and not (folder / 'earlier_run_2').exists()


def test_a_run_that_cannot_start_moves_nothing(folder, scenes):
    before = names(folder)
    with pytest.raises(InputError):
        run(folder, scenes, train_dataloader__dataset__ann_file='missing.json')
    assert names(folder) == before


def test_a_folder_that_an_older_release_mixed_keeps_the_longer_run(folder, scenes):
    (folder / 'last_checkpoint').write_text(str(folder / 'iter_2.pth'))
    longer = (folder / 'iter_6.pth').read_bytes()
    run(folder, scenes, 'auto', optim_wrapper__optimizer__lr=1e-5)
    assert (folder / 'earlier_run_1/iter_6.pth').read_bytes() == longer


def test_checkpoints_in_an_out_dir_are_moved_aside_too(scenes, tmp_path):
    options = dict(NO_VALIDATION, default_hooks__checkpoint__out_dir=str(tmp_path / 'out'))
    run(tmp_path / 'run', scenes, **options)
    first = (tmp_path / 'out/run/iter_6.pth').read_bytes()
    run(tmp_path / 'run', scenes, randomness__seed=1, **options)
    assert locate_checkpoint(str(tmp_path / 'run/earlier_run_1')).read_bytes() == first


@pytest.mark.parametrize('how', ['into another folder', 'a copied folder'])
def test_resuming_leaves_the_original_folder_alone(finished, scenes, tmp_path, how):
    before, branch = snapshot(finished), tmp_path / 'branch'
    if how == 'a copied folder':
        shutil.copytree(finished, branch)
    source = 'auto' if how == 'a copied folder' else finished / 'iter_6.pth'
    hooks = [dict(type='ScriptedScores', best=8)]
    run(branch, scenes, source, hooks=hooks, train_cfg__max_iters=8, **BEST)
    assert snapshot(finished) == before
    assert names(branch, 'best*.pth') == ['best_mlm_loss_iter_8.pth']


def test_a_branch_inherits_the_best_checkpoint(finished, scenes, tmp_path):
    options = dict(BEST, train_cfg__max_iters=8, default_hooks__checkpoint__prefer_best=True)
    run(tmp_path, scenes, finished, hooks=[dict(type='ScriptedScores', best=6)], **options)
    best = locate_checkpoint(str(tmp_path))
    assert best == tmp_path / 'best_mlm_loss_iter_6.pth'
    assert best.read_bytes() == (finished / best.name).read_bytes()


def test_going_back_in_the_same_folder_keeps_both_lines(folder, finished, scenes):
    hooks = [dict(type='ScriptedScores', best=4)]
    run(folder, scenes, folder / 'iter_2.pth', hooks, optim_wrapper__optimizer__lr=1e-5, **BEST)
    for name in names(finished):
        assert (folder / 'earlier_run_1' / name).read_bytes() == (finished / name).read_bytes()
    assert names(folder) == ['best_mlm_loss_iter_4.pth', 'iter_2.pth', 'iter_4.pth', 'iter_6.pth']


def test_no_dump_replaces_a_config(scenes, tmp_path, command):
    flat = write_config(tmp_path / 'configs', scenes, train_cfg__max_iters=2)
    mine = tmp_path / 'mine.py'
    mine.write_text(text := f'# My notes.\n_base_ = {str(flat)!r}\n')
    command(f'train {mine} --work-dir {tmp_path}')
    dump = (tmp_path / 'mine_dump1.py').read_text()
    assert 'max_iters=2' in dump
    command(f'test {mine} {tmp_path} --work-dir {tmp_path} --cfg-options train_cfg.max_iters=5')
    assert (mine.read_text(), (tmp_path / 'mine_dump1.py').read_text()) == (text, dump)
    # A dump is an input too, once a run is started from it.
    command(f'train {tmp_path}/mine_dump1.py --cfg-options train_cfg.max_iters=1')
    assert (mine.read_text(), (tmp_path / 'mine_dump1.py').read_text()) == (text, dump)


def test_a_test_keeps_the_dump_of_training_and_an_edited_dump_is_kept(scenes, tmp_path, command):
    config, work = write_config(tmp_path, scenes, train_cfg__max_iters=2), tmp_path / 'run'
    command(f'train {config} --work-dir {work}')
    dump = (work / 'config.py').read_text()
    command(f'test {config} {work} --work-dir {work}')
    assert (work / 'config.py').read_text() == dump
    command(f'train {config} --work-dir {work} --resume --cfg-options train_cfg.max_iters=3')
    assert 'max_iters=3' in (work / 'config.py').read_text()
    (work / 'config.py').write_text(edited := f'{dump}# Edited.\n')
    command(f'train {config} --work-dir {work}')
    assert (work / 'config.py').read_text() == edited


def test_a_stock_runner_protects_the_folder_too(folder, scenes):
    config = write_config(folder, scenes, train_cfg__max_iters=2, **NO_VALIDATION)
    config.write_text(text := f'# Mine.\n{config.read_text()}')
    Runner.from_cfg(load_config(config)).train()
    assert config.read_text() == text and (folder / 'earlier_run_1/iter_6.pth').exists()


def test_a_second_job_is_refused_and_a_killed_one_leaves_no_lock(scenes, tmp_path):
    options = dict(train_cfg__max_iters=500, train_dataloader__num_workers=2)
    config = write_config(tmp_path, scenes, hooks=[dict(type='Dawdle')], **options)
    other = write_config(tmp_path / 'other', scenes, work_dir=str(tmp_path))
    first = Job('train', config, variables=lambda rank: dict(SLURM_JOB_ID=41))
    try:
        wait_until((tmp_path / 'iter_2.pth').exists)
        refusal = Job('train', other, ranks=2).ends_with(2)
        assert f'Slurm job 41, process {first.processes[0].pid}' in refusal
        assert not (tmp_path / 'earlier_run_1').exists()
        Job('test', other, tmp_path).ends_with(0)
        first.processes[0].kill()  # Its workers live on for a few seconds.
        wait_until(lambda: not first.processes[0].is_alive())
        with lock_folder(tmp_path):
            pass
    finally:
        first.kill()


def test_a_disk_without_locks_gets_a_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, 'lockf', refuse)
    with pytest.warns(UserWarning, match='cannot be locked'), lock_folder(tmp_path):
        pass


@pytest.mark.parametrize(
    ('setting', 'message'),
    [
        (dict(interval=0.5), 'whole number'),
        (dict(max_keep_ckpt=10), 'max_keep_ckpts'),
        (dict(filename_tmpl='model.pth'), 'iter_{}.pth'),
    ],
)
def test_a_slip_in_the_checkpoint_hook_is_refused_at_once(setting, message):
    with pytest.raises(InputError, match=re.escape(message)):
        HOOKS.build(dict(type='SafeCheckpointHook', **setting))


def test_an_unknown_score_costs_no_training(scenes, tmp_path, capsys):
    run(tmp_path, scenes, **{**BEST, 'default_hooks__checkpoint__save_best': 'accuracy'})
    assert re.search("no score 'accuracy'.*itm_accuracy", capsys.readouterr().out)
    assert (tmp_path / 'iter_6.pth').exists()


@pytest.mark.parametrize('ranks', [1, 2])
def test_ctrl_c_saves_and_does_not_ask_for_a_requeue(scenes, finished, tmp_path, ranks):
    hooks = [dict(type='SignalSelf', update=3, name='SIGINT', rank=ranks - 1, group=True)]
    config = write_config(tmp_path, scenes, hooks=hooks, train_dataloader__num_workers=1)
    printed = Job('train', config, ranks=ranks).ends_with(130)
    assert 'Stopped by Ctrl-C after update 3' in printed and 'Traceback' not in printed
    assert run(tmp_path, scenes, 'auto').iter == 6
    if ranks == 1:
        assert_identical(weights(tmp_path), weights(finished))


def test_a_second_ctrl_c_stops_at_once(scenes, tmp_path):
    job = Job('train', write_config(tmp_path, scenes, hooks=[dict(type='Hang')]))
    wait_until((tmp_path / 'hanging').exists)
    os.kill(job.processes[0].pid, signal.SIGINT)
    wait_until(lambda: 'Press Ctrl-C again' in job.output)
    time.sleep(1.1)
    os.kill(job.processes[0].pid, signal.SIGINT)
    assert 'KeyboardInterrupt' in job.ends_with(1)


def test_a_folder_means_its_best_only_where_the_recipe_says_so(scenes, tmp_path, capsys):
    for prefer, name in ((False, 'iter_6.pth'), (True, 'best_mlm_loss_iter_4.pth')):
        options = dict(BEST, default_hooks__checkpoint__prefer_best=prefer)
        run(tmp_path / 'a', scenes, hooks=[dict(type='ScriptedScores', best=4)], **options)
        copy = Path(shutil.copytree(tmp_path / 'a', tmp_path / str(prefer)))
        capsys.readouterr()
        assert locate_checkpoint(str(copy)) == copy / name
        assert f'Using {copy / name}' in capsys.readouterr().err
    assert run(tmp_path / 'b', scenes, tmp_path / 'a', train_cfg__max_iters=7).iter == 7
    assert names(tmp_path / 'b') == ['iter_6.pth', 'iter_7.pth']
    run(tmp_path / 'a', scenes, 'auto', train_cfg__max_iters=8, **{**options, **NO_VALIDATION})
    assert locate_checkpoint(str(tmp_path / 'a')).name == 'iter_8.pth'


def test_a_work_folder_is_tested_with_its_own_config(scenes, tmp_path, command):
    config = write_config(tmp_path, scenes, GROUNDING, image_size=32, train_cfg__val_interval=0.34)
    work = tmp_path / 'run'
    printed, _ = command(f'train {config} --work-dir {work}')
    assert sum('Saving checkpoint at 3 ' in line for line in printed) == 1
    for name, arguments in dict(a=f'{config} {work}', b=work, c=work / 'iter_6.pth').items():
        command(f'test {arguments} --out {tmp_path}/{name}.json --out-item metrics')
    a, b, c = (json.loads((tmp_path / f'{name}.json').read_text()) for name in 'abc')
    assert a['box_accuracy'] == b['box_accuracy'] and a['mask_miou'] == c['mask_miou']
    assert 'vlc-mm test CONFIG CHECKPOINT' in command(f'test {config}', status=2)[1][0]


def test_two_work_folders_of_one_name_do_not_share_an_out_dir(scenes, tmp_path):
    options = dict(NO_VALIDATION, default_hooks__checkpoint__out_dir=str(tmp_path / 'out'))
    for parent in 'xy':
        (tmp_path / parent).mkdir()
    run(tmp_path / 'x/run', scenes, train_cfg__max_iters=2, **options)
    before = snapshot(tmp_path / 'out')
    for resume in (None, 'auto'):
        with pytest.raises(InputError, match=r'holds the checkpoints of .*x/run'):
            run(tmp_path / 'y/run', scenes, resume, **options)
    assert snapshot(tmp_path / 'out') == before
    shutil.rmtree(tmp_path / 'y/run')
    (tmp_path / 'x/run').rename(tmp_path / 'y/run')
    assert run(tmp_path / 'y/run', scenes, 'auto', train_cfg__max_iters=3, **options).iter == 3


def test_a_file_converted_in_the_folder_does_not_stand_for_the_run(folder, command):
    command(f'convert {folder} {folder}/model.safetensors')
    assert locate_checkpoint(str(folder)).name == 'iter_6.pth'


def test_the_dump_of_a_resumed_run_still_starts_it(finished, scenes, tmp_path, command):
    start, work = str(finished / 'iter_2.pth'), tmp_path / 'run'
    config = write_config(tmp_path, scenes, load_from=start, train_cfg__max_iters=1)
    command(f'train {config} --work-dir {work}')
    command(f'train {config} --work-dir {work} --resume --cfg-options train_cfg.max_iters=2')
    copy = Path(shutil.copytree(work, tmp_path / 'copy'))
    dump = load_config(copy / 'config.py')
    assert (dump.resume, dump.load_from, dump.work_dir) == (False, start, str(copy))
    before = snapshot(work)
    command(f'train {copy}/config.py')
    command(f'test {copy}/earlier_run_1')
    assert snapshot(work) == before


def test_new_settings_for_a_finished_run_are_named_and_not_dumped(folder, scenes, capsys):
    dump = (folder / 'last_config').read_text()
    before = (folder / dump).read_text()
    hooks = [dict(type='ScriptedScores', best=6)]
    run(folder, scenes, 'auto', hooks, **BEST)
    assert 'train nothing' not in capsys.readouterr().out
    run(folder, scenes, 'auto', hooks, optim_wrapper__optimizer__lr=0.5, **BEST)
    assert 'nothing: optim_wrapper.optimizer.lr (was 0.002, now 0.5).' in capsys.readouterr().out
    assert (folder / dump).read_text() == before


def test_scores_on_another_validation_set_do_not_retire_the_best(folder, scenes, capsys):
    options = dict(BEST, train_cfg__max_iters=8, val_dataloader__dataset__indices=4)
    run(folder, scenes, 'auto', [dict(type='ScriptedScores', best=8)], **options)
    assert 'The validation set has changed' in capsys.readouterr().out
    assert names(folder, 'best*.pth') == ['best_mlm_loss_iter_6.pth', 'best_mlm_loss_iter_8.pth']


def test_a_checkpoint_hook_among_the_custom_hooks_is_safe_too(folder, scenes):
    before = (folder / 'iter_2.pth').read_bytes()
    hooks = [dict(type='CheckpointHook', by_epoch=False, interval=2)]
    config = load_config(write_config(folder, scenes, hooks=hooks, train_cfg__max_iters=2))
    config.default_hooks.checkpoint = None
    train(config)
    assert (folder / 'earlier_run_1/iter_2.pth').read_bytes() == before


def test_a_damaged_checkpoint_of_any_name_gives_way_to_the_one_before(finished, tmp_path):
    shutil.copy(finished / 'iter_4.pth', tmp_path / 'epoch_4.pth')
    (tmp_path / 'epoch_5.pth').write_bytes(b'PK\x03\x04 cut short')
    (tmp_path / 'last_checkpoint').write_text(str(tmp_path / 'epoch_5.pth'))
    assert find_latest_intact(str(tmp_path))[0] == str(tmp_path / 'epoch_4.pth')


def test_starting_weights_in_the_folder_stay(finished, scenes, tmp_path):
    mine = shutil.copy(finished / 'iter_6.pth', tmp_path / 'epoch_300.pth')
    run(tmp_path, scenes, load_from=str(mine), train_cfg__max_iters=1, **NO_VALIDATION)
    assert names(tmp_path) == ['epoch_300.pth', 'iter_1.pth']
