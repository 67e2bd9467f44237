"""Runs the manual's blocks as they are written. Only the models and the runs' lengths shrink."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from runpy import run_path

import pytest
from PIL import Image

import vlc_mm
from tests.manual import block, blocks
from tests.support import (
    ROOT,
    from_hub,
    read_expressions,
    small_siglip,
    write_lines,
)
from vlc_mm import apis
from vlc_mm.cli import main
from vlc_mm.training.splits import iter_dataset_configs

PAGES = sorted(
    str(page.relative_to(ROOT)) for page in [*ROOT.glob('*.md'), *ROOT.glob('docs/*.md')]
)
# Commands that are not run here, and why.
NOT_HERE = {
    r'^(make|pip install|source|python -m venv) ': 'They are how these tests come to run.',
    r'^(srun|sbatch) ': 'They need a cluster; tests/slurm runs them.',
    r'^(sed|img2dataset|python -m spacy download) |dandelin/': 'They are full downloads.',
    r'_4m\.py|_coco_\d|vlc_base_vqa\.py': 'They need a full data set.',
    r' CONFIG ': 'It is a pattern for the full data sets.',
    r'^vlc-mm demo ': 'tests/cli/test_demo.py serves it.',
    r'^tools/dist_train\.sh ': 'It needs 8 GPUs; tests/slurm runs it.',
    r'ground google/siglip': 'tests/models/test_siglip.py runs it.',
    r'--work-dir run |ground run ': 'tests/test_packaging.py runs them from the wheel.',
}
ELSEWHERE = {
    ('CONTRIBUTING.md', 'bash'): 'They are how these tests come to run.',
    ('docs/composition.md', 'bash'): 'tests/composition',
    ('docs/composition.md', 'python'): 'tests/composition',
    ('docs/data.md', 'python'): 'tests/datasets/test_manual_configs.py',
    ('docs/demo.md', 'python'): 'tests/cli/test_demo.py',
    ('docs/export.md', 'python'): 'tests/export/test_onnx.py',
    ('docs/gpus.md', 'bash'): 'They need GPUs; tests/test_gpu_tools.py rehearses the report.',
    ('docs/lora.md', 'bash'): 'tests/engine/test_lora_runs.py',
    ('docs/lora.md', 'python'): 'tests/engine/test_lora_runs.py',
    ('docs/training.md', 'bash'): 'tests/engine/test_training_page.py',
    ('docs/training.md', 'python'): 'tests/engine/test_training_page.py',
}
# The test that follows each tutorial.
TUTORIALS = {
    'add-a-format.md': 'tests/datasets/test_custom_format.py',
    'add-a-task.md': 'tests/test_extending.py',
    'fine-tune.md': 'tests/test_fine_tuning.py',
    'label.md': 'tests/test_labelling.py',
    'slurm.md': 'tests/slurm/test_slurm.py',
}
_PROGRAMS = 'vlc-mm python make pip source srun sbatch sed img2dataset hf mim tools/dist_train.sh'


def commands_of(script):
    """Each command's words, after the shell has expanded them."""
    body = """{ printf '%s\\0' "$FUNCNAME" "$@"; echo; }\n"""
    record = ''.join(f'{name}() {body}' for name in _PROGRAMS.split())
    shell = [shutil.which('bash'), '-ec', record + script]
    printed = subprocess.run(shell, capture_output=True, text=True, check=True, env={'PATH': '/0'})
    return [line.split('\0')[:-1] for line in printed.stdout.splitlines()]


def run_command(words):
    if any(re.search(pattern, shlex.join(words)) for pattern in NOT_HERE):
        return
    if words[:2] == ['hf', 'download']:
        from_hub(words[2], words[3])
        subprocess.run([Path(sys.executable).with_name('hf'), *words[1:]], check=True)
    elif words[0] == 'vlc-mm':
        assert main(words[1:]) == 0, words
    else:
        assert words[0] == 'python', words
        before, sys.argv = sys.argv, words[1:]
        try:
            run_path(words[1], run_name='__main__')
        except SystemExit as ended:
            assert ended.code == 0, words
        finally:
            sys.argv = before


def run_page(page):
    """Its blocks in their order. Returns the names that its Python leaves."""
    names = {}
    for language, code in re.findall(
        r'^```(bash|python)\n(.*?)^```', (ROOT / page).read_text(), re.M | re.S
    ):
        if (page, language) in ELSEWHERE:
            continue
        if language == 'bash':
            for words in commands_of(code):
                run_command(words)
        elif '_base_' not in code:
            exec(code, names)
    return names


def shrunk(path, options, load=apis.load_config):
    config = load(path, {**options, 'image_size': 32})
    model = config.model
    if 'model.init_cfg.checkpoint' in options:  # Real weights need the real model.
        config.default_hooks.checkpoint = None
    elif model.backbone.type == 'SigLIPEncoder':
        model.update(init_cfg=dict(type='Pretrained', checkpoint='siglip'))
    else:
        model.update(tokenizer='data/coco/vocab.txt', init_cfg=None)
        model.backbone.update(arch='tiny', vocab_size=32)
        model.get('mim_head', {}).update(width=32, depth=1)
    config.get('train_cfg', {}).update(max_epochs=None, max_iters=1, global_batch_size=2)
    for stage in ('train', 'val', 'test'):
        if loader := config[f'{stage}_dataloader']:
            loader.update(num_workers=0)
            if stage != 'train' or 'stem_cache' in config.default_hooks:
                for dataset in iter_dataset_configs(loader.dataset):
                    dataset.indices = 2
    return config


@pytest.fixture
def reader(desk, scenes, monkeypatch):
    """A clone with a pretrained model, in which scenes stand in for COCO."""
    monkeypatch.setattr(apis, 'load_config', shrunk)
    for folder in ('tools', 'configs'):
        os.symlink(ROOT / folder, folder)
    coco = Path(shutil.copytree(scenes, 'data/coco'))
    for split in ('train', 'val'):
        os.symlink('train2014', coco / f'{split}2017')
        os.symlink(f'captions_{split}.json', coco / f'annotations/captions_{split}2017.json')
    for variant, refs in (('refcoco+', 'unc'), ('refcocog', 'umd')):
        shutil.copytree(coco / 'refcoco', coco / variant)
        os.rename(coco / variant / 'refs(unc).p', coco / variant / f'refs({refs}).p')
    for name in ('photo', 'left', 'right'):
        shutil.copy('photos/1.jpg', f'{name}.jpg')
    assert main(['train', 'configs/vlc/vlc_base_pretrain.py', '--no-validate']) == 0


def own_files(folder, page, containing):
    """The page's example of a record, as a training and a validation set."""
    record = json.loads(block(page, 'json', containing))
    os.makedirs(Path(folder, record['image']).parent, exist_ok=True)
    Image.open('photos/1.jpg').resize((320, 240)).save(Path(folder, record['image']))
    for split in ('train', 'val'):
        write_lines(Path(folder, f'{split}.jsonl'), [record] * 2)


def test_every_page_with_code_is_run():
    source = Path(__file__).read_text()
    with_code = [page for page in PAGES if re.search('```(bash|python)', (ROOT / page).read_text())]
    assert [page for page in with_code if f"'{page}'" not in source] == []


def test_every_tutorial_is_followed():
    for page in ROOT.glob('docs/tutorials/*.md'):
        assert f'docs/tutorials/{page.name}' in (ROOT / TUTORIALS[page.name]).read_text()


@pytest.mark.slow
def test_the_readme(reader, capsys):
    os.symlink('grounding.pth', 'run')
    run_page('README.md')
    assert 'Iter(test) [1/1]    box_accuracy' in capsys.readouterr().out


@pytest.mark.slow
def test_inference(desk):
    for name in ('photo', 'left', 'right'):
        shutil.copy('photos/1.jpg', f'{name}.jpg')
    Path('queries.jsonl').write_text(block('docs/inference.md', 'json', 'image'))
    assert len(run_page('docs/inference.md')['both']) == 2
    assert len(os.listdir('drawn')) == 5


@pytest.mark.slow
def test_grounding_and_pictures(reader, capsys):
    run_page('docs/grounding.md')
    assert 'tensor([[ 32.,  64., 320., 160.]])' in capsys.readouterr().out
    assert len(os.listdir('pictures')) == 1
    images = [dict(id=1, file_name='1.jpg', domain='in-domain')]
    nocaps = dict(images=images, annotations=[dict(image_id=1, caption='a red circle')])
    Path('nocaps_val_4500_captions.json').write_text(json.dumps(nocaps))
    run_page('docs/pictures.md')
    drawn = {'words', 'push', 'reconstruction', 'clusters', 'nouns', 'circle'}
    assert {file.stem for file in Path().glob('*.png')} == drawn
    assert Path('report.html').is_file()


@pytest.mark.slow
def test_export(desk):
    pytest.importorskip('onnxscript')
    run_page('docs/export.md')
    assert Path('grounding.onnx').is_file()


@pytest.mark.slow
def test_own_data(reader):
    own_files('my_data', 'docs/grounding-data.md', 'bbox')
    assert read_expressions('my_data/val.jsonl')[0].box == (12, 40, 192, 190)
    [table] = [code for code in blocks('docs/data.md', '') if code.startswith('image,caption')]
    shutil.copy('photos/2.jpg', 'my_data/2.jpg')
    for split in ('train', 'val'):
        Path(f'my_data/{split}.csv').write_text(f'{table}2.jpg,a red circle\n')
    Path('mine.py').write_text(block('docs/grounding-data.md', 'python', 'vlc_base_grounding'))
    assert main(['train', 'mine.py']) == 0
    own_files('my_questions', 'docs/tasks.md', 'question')
    for page in ('docs/tasks.md', 'docs/data.md'):
        run_page(page)
    assert vlc_mm.load_model('work_dirs/vlc_base_vqa_custom').answers == ['cat']


@pytest.mark.slow
def test_checkpoints(reader, real_data):
    os.symlink(real_data / 'authors-release/tiny.ckpt', 'authors_vqa.ckpt')
    Path('ans2label.json').write_text(json.dumps({f'answer{row}': row for row in range(11)}))
    assert run_page('docs/checkpoints.md')['states'].patches.shape == (1, 576, 64)


@pytest.mark.slow
@pytest.mark.extended
def test_a_node_with_no_network(reader):
    if not Path(sys.executable).with_name('hf').exists():
        pytest.skip('this huggingface_hub has no hf command')
    shutil.rmtree('work_dirs')
    run_page('docs/install.md')
    [log] = Path('work_dirs').glob('*/*/*.log')
    assert 'Weights from models/mae' in log.read_text()
    shutil.rmtree('models')


@pytest.mark.slow
@pytest.mark.extended
def test_the_runs_behind_the_results(reader, real_data):
    for name in ('refcoco-2k', 'coco-tiny', 'flickr8k', 'flickr8k-mini'):
        os.symlink(real_data / name, name)
    small_siglip(Path('siglip'))
    run_page('docs/results.md')
    assert len(json.loads(Path('shuffled.json').read_text())) == 2


def test_pages_for_clusters_and_full_data_sets(desk, capsys):
    Path('captions.json').write_text('[{"image_id": 1, "caption": "a red circle"}]')
    references = dict(images=[dict(id=1)], annotations=[dict(image_id=1, caption='a red circle')])
    Path('references.json').write_text(json.dumps(references))
    for page in ('docs/captioning.md', 'docs/cluster.md', 'docs/paper.md'):
        run_page(page)
    assert json.loads(capsys.readouterr().out)['ROUGE_L'] == 1
    base = "_base_ = 'vlc_mm::vlc/vlc_base_pretrain.py'\n"
    Path('logged.py').write_text(base + block('docs/cluster.md', 'python', 'wandb'))
    assert len(apis.load_config('logged.py').visualizer.vis_backends) == 3
