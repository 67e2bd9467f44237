"""No output replaces an input, and every output appears whole or not at all."""

import os
import resource
import shutil
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import mmengine
import pytest
from PIL import Image

from tests.shelf import CONFIGS
from tests.support import write_lines
from vlc_mm.apis import load_config
from vlc_mm.models import VLCTask

pytestmark = pytest.mark.slow
GROUNDING, VQA = 'test grounding.py grounding.pth', 'test vqa.py vqa.pth'


@pytest.fixture(scope='module')
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp('configs')
    for task in 'grounding', 'vqa', 'pretrain':
        options = dict(data_root='data', work_dir='run', load_from=None)
        load_config(CONFIGS[task], options).dump(folder / f'{task}.py')
    return folder


@pytest.fixture(autouse=True)
def data(desk, scenes, configs):
    shutil.copytree(configs, desk, dirs_exist_ok=True)
    shutil.copytree(scenes, 'data')


def contents():
    files = (path for path in Path().rglob('*') if path.parts[0] not in ('run', 'cache'))
    return {path: path.read_bytes() for path in files if path.is_file()}


@pytest.fixture
def refusal(command, monkeypatch):
    """The message of a command that must stop before it predicts, and change no file."""

    def run(line):
        before = contents()
        with monkeypatch.context() as patch:
            patch.setattr(VLCTask, 'forward', lambda *_, **__: pytest.fail('the model ran'))
            _, said = command(line, status=2)
        assert contents() == before
        return said[-1]

    return run


def test_a_test_replaces_none_of_its_inputs(refusal):
    Path('base.json').write_text('{"log_level": "INFO"}')
    text = Path('vqa.py').read_text()
    Path('child.py').write_text(f"_base_ = 'base.json'\n{text}")
    shutil.copy('vqa.pth', 'weights.pkl')
    os.symlink('data', 'linked')
    for line in (
        'test pretrain.py pretrain.pth --out linked/annotations/captions_testA.json',
        f'{GROUNDING} --out data/refcoco/instances.json --out-item metrics',  # No config names it.
        'test child.py vqa.pth --out base.json',
        'test vqa.py weights.pkl --out ./weights.pkl',
        f'{VQA} --cfg-options test_evaluator.submission=../data/vocab.txt',
        'train vqa.py --cfg-options train_cfg.max_iters=1 '
        'val_evaluator.submission=../data/annotations/questions_val.jsonl',
    ):
        assert 'is also an input' in refusal(line), line
    line = f'{VQA} --out run/a.json --cfg-options test_evaluator.submission=a.json'
    assert 'two outputs' in refusal(line)


def test_what_cannot_be_written_is_refused_before_the_work(refusal):
    Path('folder.json').mkdir()
    for line in (
        f'{GROUNDING} --out folder.json',
        f'{GROUNDING} --show-dir vqa.pth',
        'ground absent.pth photos red --out vqa.pth/drawn',
        'report absent.json --out vqa.pth/report.html',
        'quickstart --work-dir vqa.pth/run',
    ):
        assert 'cannot be written' in refusal(line), line


def test_no_picture_replaces_a_photo(refusal, command):
    for name in '1_1.png', '000000_1.png':
        Image.open('photos/1.jpg').save(f'photos/{name}')
    Path('list.txt').write_text('photos/1.jpg\nphotos/1_1.png\n')
    row = dict(text='a red circle', bbox=[1, 1, 9, 9])
    write_lines(
        Path('own.jsonl'), [dict(row, image=f'photos/{n}') for n in ('1.jpg', '000000_1.png')]
    )
    config = load_config('grounding.py')
    pipeline = config.test_dataloader.dataset.pipeline
    config.test_dataloader.dataset = dict(
        type='GroundingDataset', ann_file='own.jsonl', test_mode=True, pipeline=pipeline
    )
    config.dump('own.py')
    for line in (
        'ground grounding.pth list.txt red --out photos',
        'draw nouns pretrain.pth own.jsonl --parser rules --out photos/1.jpg',
        'test own.py grounding.pth --show-dir photos',
    ):
        assert 'is also an input' in refusal(line), line
    command('ground grounding.pth photos/1_1.png red --out photos')  # Its picture has another name.
    assert Path('photos/1_1_1.png').is_file()


def test_the_quick_start_spares_real_data(refusal):
    Path('data/vocab.txt').unlink()
    assert 'holds data that the scenes could replace' in refusal(
        'quickstart --work-dir . --scale 1e-9'
    )


@contextmanager
def disk_full_beyond(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize('flags', ['--out a.json', '--show-dir pictures --interval 1000'])
def test_a_failed_write_leaves_the_earlier_output(command, monkeypatch, flags):
    command(f'{GROUNDING} {flags}')
    before, forward = contents(), VLCTask.forward
    with ExitStack() as stack:

        def fill_the_disk(*arguments, **options):
            stack.enter_context(disk_full_beyond(5000))
            return forward(*arguments, **options)

        monkeypatch.setattr(VLCTask, 'forward', fill_the_disk)
        _, said = command(f'{GROUNDING} {flags} --cfg-options log_level=ERROR', status=2)
    assert 'cannot be written' in said[-1]
    assert contents() == before


def test_an_earlier_output_is_replaced_in_each_format(command):
    for name in 'a.json', 'a.yaml', 'a.pkl':
        Path('data', name).write_text('earlier')
        command(f'{VQA} --out data/{name}')
    assert (
        mmengine.load('data/a.json') == mmengine.load('data/a.yaml') == mmengine.load('data/a.pkl')
    )
    questions = Path('data/annotations/questions_testA.jsonl').read_text().splitlines()
    assert len(mmengine.load('data/a.json')) == len(questions)
