"""`make test-slurm` runs these beside a real Slurm: two nodes, and one with stand-ins for GPUs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.datasets.corpora import write_corpora
from tests.manual import block
from tests.runs import assert_identical, wait_until, weights, write_config
from tests.support import ROOT
from vlc_mm.apis import evaluate, load_config

pytestmark = pytest.mark.slurm
TOOLS = ROOT / 'tools'
PAGE = 'docs/tutorials/slurm.md'
UPDATES = 60


def shell(*command, **variables):
    environment = {**os.environ, 'PYTHON': sys.executable, 'PYTHONPATH': str(ROOT), **variables}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, timeout=400
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def tutorial(containing, more=''):
    """Runs a block of the tutorial in an active environment, with `more` after its last word."""
    script = block(PAGE, 'bash', containing).rstrip()
    path = f'{Path(sys.executable).parent}:{os.environ["PATH"]}'
    return shell('bash', '-ec', f'{script} {more}', PATH=path, PYTHON='')


def on_two_nodes(script, *arguments):
    layout = dict(GPUS='2', GPUS_PER_NODE='1', CPUS_PER_TASK='1')
    return shell(TOOLS / script, 'cpu', 'vlc', *arguments, **layout)


def configured(folder, scenes, **options):
    length = dict(train_cfg__max_iters=UPDATES, default_hooks__checkpoint__interval=1000)
    return write_config(folder, scenes, train_dataloader__num_workers=1, **length, **options)


@pytest.fixture(scope='module')
def unbroken(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('unbroken')
    printed = on_two_nodes('slurm_train.sh', configured(folder, scenes), folder)
    assert 'Global batch: 8 = 2 rank(s) x 4 at once x 1 step(s)' in printed
    return folder


def test_slurm_test_scores_as_one_process_does(unbroken, tmp_path):
    config, checkpoint = unbroken / 'config.py', unbroken / f'iter_{UPDATES}.pth'
    out = ('--work-dir', tmp_path, '--out', tmp_path / 'scores.json', '--out-item', 'metrics')
    on_two_nodes('slurm_test.sh', config, checkpoint, *out)
    alone = evaluate(
        load_config(config, {'work_dir': str(tmp_path), 'launcher': 'none'}), checkpoint
    )
    assert json.loads((tmp_path / 'scores.json').read_text()) == pytest.approx(alone, abs=1e-6)


def test_dist_train_spreads_over_an_allocation_and_passes_a_signal_on(scenes, unbroken, tmp_path):
    config, output = configured(tmp_path, scenes, hooks=[dict(type='Dawdle')]), tmp_path / 'out'
    train = f'{TOOLS}/dist_train.sh {config} 1 --resume'
    script = f'{train}; echo "first status $?"; {train} --cfg-options custom_hooks=None'
    job = shell('sbatch', '--parsable', '--nodes=2', f'--output={output}', '--wrap', script).strip()
    wait_until((tmp_path / 'running_0').exists)
    shell('scancel', '--signal=USR1', job)
    wait_until(lambda: not shell('squeue', '-h').strip(), pause=1)
    first_attempt, status = re.split(r'first status (\d+)', output.read_text())[:2]
    assert status == '75', first_attempt[-3000:]
    assert output.read_text().count('= 2 rank(s)') == 2
    assert_identical(weights(tmp_path, UPDATES), weights(unbroken, UPDATES))


def test_the_tutorials_doctor_joins_both_nodes():
    assert tutorial('--ntasks-per-node=1 vlc-mm doctor').count('all-reduce over 2 rank(s)') == 2


def test_the_tutorials_job_is_warned_then_preempted_and_finishes(
    scenes, unbroken, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run, name = Path('work_dirs/tiny'), 'configs/vlc/vlc_tiny_pretrain_scenes.py'
    assert (ROOT / name).is_file()
    Path('tools').symlink_to(TOOLS)
    Path(name).parent.mkdir(parents=True)
    configured(tmp_path, scenes, hooks=[dict(type='Dawdle', restarts=2)]).rename(name)
    job = tutorial('--output=tiny.log', f'train_cfg.max_iters={UPDATES}').split()[-1]
    wait_until((run / 'running_0').exists)
    assert '= 2 rank(s)' in tutorial('cat tiny.log')
    tutorial('scancel')  # The warning: the job requeues itself.
    wait_until((run / 'running_1').exists)
    shell('scontrol', 'requeue', job)  # A preemption: Slurm sends SIGTERM, and requeues.
    wait_until(lambda: not shell('squeue', '-h').strip(), pause=1)

    facts, printed = shell('scontrol', 'show', 'job', job), tutorial('grep')
    assert 'JobState=COMPLETED' in facts and 'Restarts=2' in facts, tutorial('cat tiny.log')[-3000:]
    stops = re.findall(r'Stopped by a signal after update (\d+)', printed)
    assert len(stops) == 2
    assert re.findall(r'resumed epoch: 0, iter: (\d+)', printed) == stops
    assert f'Finished at update {UPDATES}' in tutorial('tail')
    assert_identical(weights(run, UPDATES), weights(unbroken, UPDATES))


def test_the_tutorials_check_of_the_corpora(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path('configs').symlink_to(ROOT / 'configs')
    Path('data').mkdir()
    write_corpora(Path('data'))
    line = block(PAGE, 'bash', 'check-data').splitlines()[-1]
    printed, _ = command(line.removeprefix('vlc-mm '))
    assert printed.count('problems: 0') == 6


def test_a_job_that_cannot_use_its_gpus_fails_and_is_not_requeued(scenes, tmp_path):
    layout = ('--partition=gpu', '--nodes=1', '--ntasks-per-node=2', '--gres=gpu:2')
    submit = ('sbatch', '--parsable', *layout, f'--output={tmp_path}/out', TOOLS / 'train.sbatch')
    job = shell(*submit, configured(tmp_path, scenes), tmp_path).strip()
    wait_until(lambda: not shell('squeue', '-h').strip(), pause=1)
    facts = shell('scontrol', 'show', 'job', job)
    assert 'JobState=FAILED' in facts and 'Restarts=0' in facts
    assert (
        'error: The job was given GPUs (CUDA_VISIBLE_DEVICES=0,1)' in (tmp_path / 'out').read_text()
    )


@pytest.mark.parametrize('gpus', ['--ntasks=2 --gpus-per-task=1', '--gpus=2 --ntasks-per-gpu=1'])
def test_dist_train_gives_its_ranks_all_the_gpus_of_a_node(scenes, tmp_path, gpus):
    train = f'{TOOLS}/dist_train.sh {configured(tmp_path, scenes)} 2'
    shell('sbatch', '--partition=gpu', *gpus.split(), f'--output={tmp_path}/out', '--wrap', train)
    wait_until(lambda: not shell('squeue', '-h').strip(), pause=1)
    assert 'given GPUs (CUDA_VISIBLE_DEVICES=0,1)' in (tmp_path / 'out').read_text()
