"""The manual's task, in a file outside the repository, through every command."""

import json
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

import pytest
import torch
from mmpretrain.registry import DATASETS, METRICS, MODELS
from PIL import Image

from tests.manual import block, blocks
from tests.runs import Job
from tests.support import ROOT, python, small_model
from vlc_mm import InputError, Predictor
from vlc_mm.apis import load_config
from vlc_mm.models import TaskSpec, VLCTask

PAGE = 'docs/tutorials/add-a-task.md'


def run_in_new_process(folder, words, status=0):
    """Nothing of the task is imported there, unless the command does it."""
    job = Job(words[0], folder / words[1], *words[2:], variables=lambda rank: dict(PWD=folder))
    return job.ends_with(status)


@pytest.mark.slow
def test_a_task_in_one_file_trains_tests_converts_predicts_and_exports(tmp_path):
    for name in ('make_counts.py', 'counting.py', 'counting_config.py'):
        (tmp_path / name).write_text(block(PAGE, 'python', f'# {name}'))
    make_data, *lines = map(shlex.split, ''.join(blocks(PAGE, 'bash')).splitlines())
    assert python(*make_data[1:], cwd=tmp_path).stdout == block(PAGE, 'text', 'starting with')
    commands = {words[1]: words[1:] for words in lines}
    assert list(commands) == ['train', 'test', 'convert', 'predict', 'export']
    run_in_new_process(tmp_path, commands['train'])
    tested = run_in_new_process(tmp_path, commands['test'])
    accuracy, baseline = re.search(r'accuracy: ([\d.]+) +baseline: ([\d.]+)', tested).groups()
    assert float(accuracy) > 0.9
    assert f'baseline: {baseline}' in block(PAGE, 'text', 'Iter(test)')

    run_in_new_process(tmp_path, commands['convert'])
    [line] = re.findall('{"image.*', run_in_new_process(tmp_path, commands['predict']))
    result = json.loads(line)
    assert 0.5 < result.pop('score') <= 1
    first = json.loads((tmp_path / 'my_counts/val.jsonl').read_text().splitlines()[0])
    assert result == dict(first, image='my_counts/val_0.png')
    refusal = run_in_new_process(tmp_path, commands['predict'][:-2], status=2)
    assert re.search('names a VLCCounting.*--custom-imports MODULE', refusal)
    if find_spec('onnxscript'):
        exported = run_in_new_process(tmp_path, commands['export'])
        assert re.search(r'\(counting, .*from PyTorch: count 0, score', exported, re.S)


@pytest.fixture
def registries(monkeypatch):
    """What a test registers or imports is forgotten after it."""
    for registry in (DATASETS, METRICS, MODELS):
        monkeypatch.setattr(registry, '_module_dict', dict(registry.module_dict))
    monkeypatch.setattr(sys, 'path', list(sys.path))


def test_a_task_that_declares_nothing_gives_its_predicted_fields(desk, registries):
    source = block(PAGE, 'python', '# counting.py')
    Path('plain.py').write_text(re.sub(r'    spec = .*', '', source))
    run_path('plain.py')
    model = small_model('VLCCounting', max_count=3)
    model.counter.bias.data = torch.tensor([0.0, 9, 0, 0])  # Not the last class.
    torch.save(model.state_dict(), 'counter.pth')
    result = Predictor('counter.pth').predict('photos/1.jpg', 'red')
    assert result.outputs == dict(label=1, score=result.score) and result.score > 0.9
    assert str(result) == f"photos/1.jpg  'red'  label 1  score {result.score:.3f}"
    with pytest.raises(InputError, match=r'cannot answer a question.*serves `predict`'):
        Predictor('counter.pth').ask('photos/1.jpg', 'red')


def test_a_task_of_two_images_with_no_text_and_no_score(desk, registries, command):
    @MODELS.register_module()
    class Brighter(VLCTask):
        spec = TaskSpec(num_images=2, needs_text=False)

        def predict(self, images, samples):
            for sample, pair in zip(samples, images, strict=True):
                sample.pred_side = ('left', 'right')[pair.mean(dim=(1, 2, 3)).argmax()]
            return samples

    torch.save(small_model('Brighter').state_dict(), 'brighter.pth')
    for name in ('black', 'white'):
        Image.new('RGB', (9, 9), name).save(f'{name}.png')
    [line], _ = command('predict brighter.pth black.png white.png --json')
    assert json.loads(line) == dict(left='black.png', right='white.png', side='right')
    predictor = Predictor('brighter.pth')
    assert predictor.predict('white.png', right='black.png').outputs == dict(side='left')
    with pytest.raises(InputError, match='reads no text'):
        predictor.predict('white.png', 'a text', right='black.png')


@pytest.mark.parametrize(
    ('name', 'task', 'inputs'),
    [
        ('ground', 'grounding', 'photos "the red circle"'),
        ('ask', 'vqa', 'photos/1.jpg "the circle"'),
        ('ask', 'generation', 'photos/1.jpg "the circle"'),
        ('caption', 'captioner', 'photos/1.jpg photos/2.jpg'),
        ('compare', 'nlvr', 'photos/1.jpg photos/2.jpg "a red shape"'),
    ],
)
def test_predict_equals_the_tasks_own_command(desk, command, name, task, inputs):
    own, _ = command(f'{name} {task}.pth {inputs} --json')
    assert own and command(f'predict {task}.pth {inputs} --json')[0] == own


@pytest.mark.parametrize('task', ['pretrain', 'retrieval'])
def test_predict_gives_a_matching_models_search_score(desk, task):
    predictor = Predictor(f'{task}.pth')
    [best] = predictor.search('photos', 'a red circle', top=1, index=False)
    assert predictor.predict(best.image, 'a red circle').score == pytest.approx(
        best.score, abs=1e-5
    )
    with pytest.raises(InputError, match='one image at a time'):
        predictor.predict(best.image, 'a red circle', right=best.image)


def test_predict_serves_a_classifier(desk, command):
    config = load_config(ROOT / 'configs/vlc/vlc_tiny_classification_scenes.py')
    model = MODELS.build(config.model)
    model.head.fc.bias.data[2] = 20
    torch.save({'meta': {'cfg': config.pretty_text}, 'state_dict': model.state_dict()}, 'c.pth')
    lines, _ = command('predict c.pth photos --json')
    assert [json.loads(line)['label'] for line in lines] == [2] * 5


@pytest.mark.parametrize(
    'name',
    [
        'predict',
        'ground',
        'ask',
        'caption',
        'compare',
        'search',
        'convert',
        'export',
        'demo',
        'train',
        'test',
    ],
)
def test_commands_that_load_a_checkpoint_import_first(desk, registries, command, name):
    Path('broken.py').write_text('1 / 0')
    inputs = 'a' if name in ('demo', 'train') else 'a b'
    _, [error] = command(f'{name} {inputs} --custom-imports broken.py', status=2)
    assert 'broken.py cannot be imported (ZeroDivisionError' in error


def test_a_file_that_another_module_hides_is_refused(desk, registries, command):
    Path('json.py').write_text('')
    _, [error] = command('draw clusters pretrain.pth photos/1.jpg --custom-imports json.py', 2)
    assert 'hidden by another module named json' in error
