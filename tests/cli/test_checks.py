import json
import pickle
from types import SimpleNamespace

import pytest

from tests.datasets.corpora import jpeg, write
from tests.support import GROUNDING, python, write_lines
from vlc_mm.cli import main


def checked(capsys, *arguments):
    status = main(['check-data', *map(str, arguments), '--json'])
    report = json.loads(capsys.readouterr().out)
    assert status == bool(report['problems'])
    return [report[key] for key in ('task', 'samples', 'images', 'problems')]


@pytest.mark.parametrize(
    ('arguments', 'expected'),
    [
        ('annotations/coco_karpathy_test.json --no-images', ['captions', 25_009, 5000]),
        ('annotations/transvg_unc_testA.pth --no-images', ['grounding', 5657, 750]),
        ('coco-tiny/annotations/captions_val2017.json', ['captions', 250, 50]),
        ('refcoco-mini/val.jsonl', ['grounding', 462, 40]),
    ],
)
def test_real_files_are_counted_as_their_makers_count_them(real_data, capsys, arguments, expected):
    file, *flags = arguments.split()
    assert checked(capsys, real_data / file, *flags) == [*expected, []]


def test_every_problem_is_listed_at_once(tmp_path, capsys):
    write(tmp_path / 'a.jpg', jpeg(0))
    write(tmp_path / 'b.jpg', jpeg(0)[:-40])
    file = write(tmp_path / 'a.csv', 'image,caption\na.jpg,\na.jpg,x\nb.jpg,x\nc.jpg,x\n,x\n')
    *counts, problems = checked(capsys, file)
    assert counts == ['captions', 3, 3]
    causes = ('line 2: the text is empty', 'line 6', 'b.jpg cannot be', 'c.jpg does not exist')
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))
    assert main(['check-data', str(file), '--no-images']) == 1
    assert 'task: captions\nsamples: 3\nimages: 3\nproblems: 2\n' in capsys.readouterr().out

    (tmp_path / 'other').mkdir()
    write(tmp_path / 'other/c.jpg', jpeg(0))  # A namesake must not move the image folder.
    rows = [dict(image=n, text='x', bbox=[200, 0, 9, 9]) for n in ('a.jpg', 'c.jpg', 'a.jpg')]
    problems = checked(capsys, write_lines(tmp_path / 'a.jsonl', rows))[-1]
    causes = ('line 1: the box', 'line 3: the box', 'c.jpg does not exist')
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))


def test_a_grounding_config_and_an_absent_file(scenes, capsys):
    task, _, images, problems = checked(capsys, GROUNDING, '--cfg-options', f'data_root={scenes}')
    photos = {
        ref['image_id'] for ref in pickle.loads((scenes / 'refcoco/refs(unc).p').read_bytes())
    }
    assert (task, images, problems) == ('grounding', len(photos), [])
    assert main(['check-data', 'absent.csv']) == 2


def test_the_doctor_lists_versions_devices_and_patches(capsys):
    import torch

    assert main(['doctor']) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in (torch.__version__, 'CPU', 'gloo', 'checkpoint_loading'))
    assert 'all-reduce over 1 rank(s)' in printed and not torch.distributed.is_initialized()


@pytest.mark.parametrize('gpus', [0, 1, 8])
def test_the_doctor_wants_shared_memory_for_each_gpu(monkeypatch, gpus):
    from vlc_mm.cli.doctor import _find_warnings

    monkeypatch.setattr('torch.cuda.device_count', lambda: gpus)
    monkeypatch.setattr('shutil.disk_usage', lambda _: SimpleNamespace(total=2 << 30))
    assert any('--shm-size=16g' in warning for warning in _find_warnings()) == (gpus == 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('module', 'failure', 'remedy'),
    [
        ('torch', "ModuleNotFoundError('torch')", 'pip install torch'),
        ('torchvision', "RuntimeError('operator torchvision::nms does not exist')", 'must match'),
    ],
)
def test_the_doctor_names_the_remedy(tmp_path, module, failure, remedy):
    write(tmp_path / f'{module}.py', f'raise {failure}')
    done = python('-m', 'vlc_mm', 'doctor', check=False, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, '')
    assert f'problem: {module} does not import' in done.stdout and remedy in done.stdout
