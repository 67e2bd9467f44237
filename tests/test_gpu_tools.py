"""The tools that estimate and measure a GPU's work, as far as a CPU can try them."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from importlib import import_module
from unittest import SkipTest

import pytest
import torch

from tests.runs import NO_VALIDATION, write_config
from tests.support import ROOT, python
from vlc_mm.apis import load_config

BENCHMARKS = ROOT / 'tools/benchmarks'
FAULTY_MEASURER = """
import os, time, unittest

def measure(row):
    if row == 'large':
        raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')
    if row == 'absent':
        raise unittest.SkipTest('no such package')
    if row == 'crash':
        os._exit(3)
    if row == 'hang':
        time.sleep(600)
    return dict(pid=os.getpid(), inverse=1 / row)

def start():
    return measure

def refuse():
    raise ValueError('no kernel runs')
"""


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module


@pytest.mark.slow
def test_a_faulty_row_costs_no_other(tool, tmp_path, monkeypatch):
    (tmp_path / 'faulty_measurer.py').write_text(FAULTY_MEASURER)
    monkeypatch.syspath_prepend(tmp_path)
    Worker, faulty = tool('gpu_report_parts.worker').Worker, tool('faulty_measurer')
    with Worker(faulty.start, time.monotonic() + 600) as worker:
        rows = [1, 'large', 'absent', 2, 0, 'crash', 'hang', 4]
        results = [worker.run(row, 0 if row == 'hang' else 60) for row in rows]
        assert worker.is_usable
    assert [result['status'] for result in results] == [
        *('measured', 'out of memory', 'skipped', 'measured'),
        *('failed', 'failed', 'out of time', 'measured'),
    ]
    assert results[0]['pid'] == results[3]['pid'] != results[7]['pid']
    assert 'ZeroDivisionError' in results[4]['traceback']
    assert 'status 3' in results[5]['reason']
    with pytest.raises(ProcessLookupError):
        os.kill(results[7]['pid'], 0)
    with Worker(faulty.refuse, time.monotonic() + 600) as worker:
        assert worker.run(1, 60)['reason'] == 'ValueError: no kernel runs'
        assert not worker.is_usable
    with Worker(faulty.start, time.monotonic()) as worker:
        assert worker.run('hang', 600)['status'] == 'out of time'
        assert not worker.is_usable


def test_the_report_is_whole_after_every_row(tool, tmp_path):
    rows = [r for r in tool('gpu_report_parts.plan').plan_rows(True) if r.job == 'pretrain']
    report = tool('gpu_report_parts.report').Report(tmp_path, True, rows, ['tests'])
    by_name = {row.name.removeprefix('pretrain_'): row for row in rows}
    for name, speed in dict(baseline_128=400, eager_128=800, baseline_64=320).items():
        figures = dict(pairs_per_second=speed, mfu=speed / 2500, peak_bytes=38e9)
        report.add_row(by_name[name], dict(figures, status='measured'))
        saved = json.loads((tmp_path / 'report.json').read_text())['rows']
        assert saved[f'pretrain_{name}']['pairs_per_second'] == speed
    report.add_row(by_name['eager_256'], dict(status='out of memory'))
    table = (tmp_path / 'report.md').read_text()
    assert '| pretrain_eager_128 | 800.0 | 32.0% | 38.00 | baseline 2.00 |' in table
    assert '| pretrain_eager_256 | out of memory |' in table
    assert '| pretrain_compiled_128 | not run |' in table
    assert 'Best MFU in pretraining: 32.0%' in table
    assert not report.has_failures
    report.add_tests('tests', dict(status='failed', outcomes={'a': 'failed'}))
    assert report.has_failures


@pytest.mark.slow
def test_tests_that_are_cut_short_keep_their_outcomes(tool, tmp_path, monkeypatch):
    (tmp_path / 'tests/gpu').mkdir(parents=True)
    (tmp_path / 'tests/gpu/test_gpu.py').write_text(
        'import pathlib, time\n'
        'def test_good(): pass\n'
        'def test_bad(): assert False\n'
        'def test_endless(): pathlib.Path("begun").touch(); time.sleep(600)\n'
    )
    wait = subprocess.Popen.wait

    def wait_until_it_hangs(process, timeout=None):
        while process.poll() is None and not (tmp_path / 'begun').exists():
            time.sleep(0.05)
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, 'wait', wait_until_it_hangs)
    result = tool('gpu_report_parts.testing').run_tests(tmp_path, False, False, tmp_path / 'log', 0)
    assert result['status'] == 'failed'
    assert list(result['outcomes'].values()) == ['passed', 'failed']


def write_wheel(folder, name, tag='py3-none-any'):
    info = f'{name}-1.dist-info'
    with zipfile.ZipFile(folder / f'{name}-1-{tag}.whl', 'w') as wheel:
        wheel.writestr(f'{name}.py', '')
        wheel.writestr(f'{info}/METADATA', f'Metadata-Version: 2.1\nName: {name}\nVersion: 1\n')
        wheel.writestr(f'{info}/WHEEL', f'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n')
        wheel.writestr(f'{info}/RECORD', '')


@pytest.mark.slow
def test_only_missing_packages_come_from_the_wheels(tool, tmp_path, monkeypatch):
    wheels = tool('gpu_report_parts.wheels')
    monkeypatch.setattr(wheels, 'PLACEHOLDERS', ('scipy', 'absent_library'))
    monkeypatch.setattr(sys, 'meta_path', [*sys.meta_path])
    for name in ('numpy', 'absent_tool'):
        write_wheel(tmp_path, name)
    added = wheels.install_missing(tmp_path, site := tmp_path / 'site')
    assert added == dict(from_wheels=['absent_tool'], placeholders=['absent_library'])
    assert {file.stem for file in site.glob('*.py')} == {'absent_tool', 'absent_library'}

    monkeypatch.syspath_prepend(site)
    from absent_library.deep.module import Base

    for use in (type('Child', (Base,), {}), Base.attribute.function):
        with pytest.raises(SkipTest, match='absent_library is not installed'):
            use()

    write_wheel(tmp_path, 'for_another_python', 'cp27-cp27m-linux_x86_64')
    with pytest.raises(SystemExit, match='make wheels WHEELS_FLAGS="--python 3'):
        wheels.install_missing(tmp_path, tmp_path / 'other')


@pytest.mark.extended
@pytest.mark.slow
def test_the_gpu_tests_can_train_with_the_placeholders(tool, scenes, tmp_path):
    for name in tool('gpu_report_parts.wheels').PLACEHOLDERS:
        shutil.copy(BENCHMARKS / 'gpu_report_parts/placeholder.py', tmp_path / f'{name}.py')
    config = write_config(tmp_path, scenes, train_cfg__max_iters=1, **NO_VALIDATION)
    python(ROOT / 'tools/train.py', config, PYTHONPATH=f'{tmp_path}{os.pathsep}{ROOT}')
    assert list(tmp_path.rglob('iter_1.pth'))


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < '2.6', reason='the rehearsal needs a newer torch')
@pytest.mark.extended
def test_the_report_rehearses_on_the_cpu(tmp_path):
    names = ['pretrain_eager_2', 'pretrain_baseline_4', 'ground_ours_1', 'retrieval_ours_8']
    flags = ['--out', tmp_path, '--wheels', tmp_path, '--only', *names]
    command = [sys.executable, BENCHMARKS / 'gpu_report.py', *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / 'report.json').read_text())['rows']
    assert sorted(rows) == sorted(names)
    assert all(row['mfu'] > 0 and row['peak_bytes'] > 0 for row in rows.values())
    assert [*rows['pretrain_eager_2']['ratios']] == ['baseline']
    assert (tmp_path / 'report.md').read_text() in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < '2.4', reason='its profiler tells no times of allocations')
def test_counted_memory_is_what_a_real_step_allocates(tool, tmp_path):
    counting, measuring = tool('speed_cases.counting'), tool('speed_cases.measuring')
    setup = tool('speed_cases.inputs').Setup(
        torch.device('cpu'), torch.float32, tmp_path, 16, arch='tiny', image_size=192
    )
    config = setup.load_config('vlc_base_grounding_refcoco')
    counted = counting.StepCounter(config).count_peak_bytes(16, half=False)

    model, samples = setup.build_model(config), counting.make_samples(config, 16, longest=True)
    batch = dict(inputs=setup.make_images(16, 0), data_samples=samples)

    def step(_):
        losses = model._run_forward(model.data_preprocessor(batch, True), mode='loss')
        model.parse_losses(losses)[0].backward()

    step(0)
    allocated = measuring.measure_peak_bytes(
        measuring.Candidate(step, held_tensors=list), setup.device
    )
    assert counted == pytest.approx(allocated, rel=0.05)


@pytest.mark.slow
def test_the_table_of_estimates_is_the_scripts_and_the_configs(tool, monkeypatch, capsys):
    page, estimate = (ROOT / 'docs/gpus.md').read_text(), tool('cluster_estimate')
    rows = re.findall(r'^\| `(\w+)\.py` \| (\d+) \| (\S+) \| (\S+) \| (.*) \|$', page, re.M)
    assert [name for name, *_ in rows] == estimate.CONFIGS
    for name, size, memory, *_ in rows:
        assert load_config(f'vlc_mm::vlc/{name}.py').train_dataloader.batch_size == int(size)
        # The largest power of two that leaves a fifth of 80 GB free.
        assert 32 < float(memory) <= 64 or 'sharded' in name
    if torch.__version__ >= '2.4':
        monkeypatch.setattr(sys, 'argv', ['cluster_estimate.py', 'vlc_base_grounding_refcoco'])
        monkeypatch.setattr(estimate.MMLogger, 'setLevel', lambda *_: None)
        estimate.main()
        printed = capsys.readouterr().out.splitlines()[-1].strip('| ').split(' | ')
        _, size, memory, _, _, hours, fitting = printed
        [(_, *listed, smaller)] = [row for row in rows if row[0] == sys.argv[1]]
        expected = [float(size), float(memory), float(hours)]
        assert [*map(float, listed)] == pytest.approx(expected, rel=0.1)
        assert fitting == f'{size}, {smaller}'
