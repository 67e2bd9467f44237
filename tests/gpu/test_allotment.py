"""A job uses the GPUs that it was given, or stops. These tests need a machine with none."""

import os
import subprocess
import sys

import pytest
import torch
from mmengine.runner import Runner

from tests.runs import NO_VALIDATION, Job, write_config
from tests.support import ROOT
from vlc_mm import InputError, Predictor
from vlc_mm.apis import load_config
from vlc_mm.cli import main
from vlc_mm.engine.gpu_checks import require_allotted_gpus

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='there is a GPU')


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script on the PATH, in an environment that says nothing of GPUs or Slurm."""
    for name in [name for name in os.environ if 'SLURM' in name or 'VISIBLE_DEVICES' in name]:
        monkeypatch.delenv(name)
    (tmp_path / 'bin').mkdir()
    monkeypatch.setenv('PATH', f'{tmp_path}/bin:{os.environ["PATH"]}')

    def install(name, script):
        (tmp_path / 'bin' / name).write_text(f'#!/bin/sh\n{script}\n')
        (tmp_path / 'bin' / name).chmod(0o755)

    install('nvidia-smi', 'exit 9')
    return install


@pytest.mark.parametrize(
    'variable',
    [
        *('CUDA_VISIBLE_DEVICES=0', 'ROCR_VISIBLE_DEVICES=0,1', 'NVIDIA_VISIBLE_DEVICES=GPU-5f'),
        *('SLURM_GPUS_ON_NODE=8', 'SLURM_STEP_GPUS=0', 'SLURM_JOB_GPUS=0'),
    ],
)
def test_given_gpus_must_work_unless_the_cpu_is_asked_for(program, monkeypatch, variable):
    monkeypatch.setenv(*variable.split('='))
    with pytest.raises(InputError, match=rf'given GPUs \({variable}\), but on .* says: \w+'):
        require_allotted_gpus()
    for hidden in ('', '-1'):
        monkeypatch.setenv('CUDA_VISIBLE_DEVICES', hidden)
        require_allotted_gpus(strict=True)


def test_a_gpu_that_only_the_driver_lists(program, monkeypatch):
    monkeypatch.setenv('NVIDIA_VISIBLE_DEVICES', 'all')
    require_allotted_gpus(strict=True)
    program('nvidia-smi', 'echo "GPU 0: Tesla V100"')
    with pytest.warns(UserWarning, match='Running on the CPU. The driver lists a GPU'):
        require_allotted_gpus()
    with pytest.raises(InputError, match='The driver lists a GPU'):
        require_allotted_gpus(strict=True)
    monkeypatch.setenv('SLURM_JOB_ID', '7')
    require_allotted_gpus(strict=True)


def test_every_way_to_start_stops(program, desk, scenes, monkeypatch, command):
    config = write_config(desk / 'run', scenes)
    monkeypatch.setenv('SLURM_GPUS_ON_NODE', '8')
    monkeypatch.setenv('SLURM_PROCID', '0')
    monkeypatch.setenv('LOCAL_RANK', '0')  # The commands set it.
    for line in ('train {}', 'train {} --launcher slurm', 'test {} pretrain.pth'):
        assert 'was given GPUs' in command(line.format(config), status=2)[1][-1]
    assert 'was given GPUs' in command('doctor', status=1)[0][-1]
    for start in (lambda: Runner.from_cfg(load_config(config)), lambda: Predictor('vqa.pth')):
        with pytest.raises(InputError, match='was given GPUs'):
            start()
    assert Predictor('vqa.pth', 'cpu').ask('photos', 'red')


def test_a_gpu_that_torch_has_no_code_for(scenes, tmp_path, monkeypatch, command):
    """This machine's torch fails at its first kernel too, though for another reason."""
    if not torch.version.cuda:
        pytest.skip('this build of torch has no CUDA')
    config = write_config(tmp_path, scenes, **NO_VALIDATION)
    monkeypatch.setattr('mmengine.device.utils.DEVICE', 'cuda')
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 1)
    assert 'A GPU cannot run a kernel' in command(f'train {config}', status=2)[1][-1]
    assert 'A GPU cannot run a kernel' in command('doctor', status=1)[0][-1]


def test_the_doctor_reports_a_failed_all_reduce(monkeypatch, capsys):
    def fail(_):
        raise torch.distributed.DistBackendError('NCCL error: unhandled cuda error')

    monkeypatch.setattr(torch.distributed, 'all_reduce', fail)
    assert main(['doctor']) == 1
    assert not torch.distributed.is_initialized()
    printed = capsys.readouterr().out
    assert 'unhandled cuda error' in printed and 'allow-task-sharing' in printed


@pytest.mark.slow
def test_the_doctor_reduces_over_all_ranks(tmp_path):
    printed = Job('doctor', None, ranks=2, output=tmp_path / 'output.txt').ends_with(0)
    assert printed.count('gloo, all-reduce over 2 rank(s)') == 2


def run_script(*command, **variables):
    environment = {**os.environ, 'PYTHON': sys.executable, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def test_a_nodes_launcher_does_not_inherit_one_gpu_per_task(program):
    program('srun', 'echo "$@"; env | grep -E "^SLURM.*(GPU|TRES)"')
    job = dict(SLURM_JOB_NUM_NODES='2', SLURM_JOB_CPUS_PER_NODE='64(x2)', SLURM_GPUS_PER_TASK='1')
    done = run_script(ROOT / 'tools/dist_train.sh', 'a.py', '8', **job, SLURM_GPU_BIND='single:1')
    [arguments] = done.stdout.splitlines()
    assert '--ntasks-per-node=1 --cpus-per-task=64' in arguments
    assert '--gpus-per-node=8' in arguments


@pytest.mark.parametrize(
    ('gpus_per_task', 'knows_flag', 'shares'),
    [('1', True, True), ('1', False, False), ('', True, False)],
)
def test_bound_tasks_share_their_gpus_and_an_error_is_not_requeued(
    program, gpus_per_task, knows_flag, shares
):
    program('srun', f'[ "$2" = --version ] && exit {0 if knows_flag else 255}; echo "$@"; exit 2')
    program('scontrol', 'echo requeued')
    script = ROOT / 'tools/train.sbatch'
    done = run_script('bash', script, 'a.py', 'run', SLURM_GPUS_PER_TASK=gpus_per_task)
    assert done.returncode == 2 and 'requeued' not in done.stdout
    assert ('--gres-flags=allow-task-sharing' in done.stdout) == shares


def test_each_task_gets_eight_cores(program):
    program('srun', 'echo "$@"')
    program('sinfo', 'echo gpu:8')
    done = run_script(ROOT / 'tools/slurm_train.sh', 'gpu', 'vlc', 'a.py', 'run')
    assert '--gres=gpu:8 --ntasks=8 --ntasks-per-node=8 --cpus-per-task=8' in done.stdout
